"""What several models share: ways to fetch, load and run a network."""

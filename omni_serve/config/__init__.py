"""YAML in, a validated and frozen pipeline description out."""

"""A pipeline's YAML, checked against its engines, and the routes that requests take through it."""

"""omni-serve: a server for models that speak."""

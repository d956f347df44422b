"""The schema of a pipeline's YAML file."""

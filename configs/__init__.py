"""Pipelines as YAML, chosen by name."""

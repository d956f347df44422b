"""Data that every layer shares: the YAML's schema, requests, prompts and results."""

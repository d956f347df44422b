"""The `transformers` engine: any causal language or image-text model."""

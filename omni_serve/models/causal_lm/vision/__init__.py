"""Images for the `transformers` engine, through each model's own processor and forward pass."""

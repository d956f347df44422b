"""The OpenAI-compatible HTTP server over an AsyncOmni."""

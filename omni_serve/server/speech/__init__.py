"""vLLM-Omni's further ways to speech: a WebSocket for text as it is written, and batches."""

"""The backend that generates with vLLM, and how a stage starts it."""

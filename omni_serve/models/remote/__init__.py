"""The `openai` engine: a thinker on any OpenAI-compatible server. Nothing here imports torch."""

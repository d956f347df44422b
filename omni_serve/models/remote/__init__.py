"""The `openai` engine: a thinker on any OpenAI-compatible server. Nothing here imports torch.

`body.py` writes the request, `client.py` sends it, `events.py` reads the reply, and `engine.py`
connects these to the stage.
"""

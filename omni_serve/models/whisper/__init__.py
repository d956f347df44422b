"""The `whisper` engine: a listener that turns speech into text."""

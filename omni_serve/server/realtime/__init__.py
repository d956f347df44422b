"""The WebSocket /v1/realtime. Start with `session.py`."""

"""OpenAI's Realtime API, on the WebSocket /v1/realtime.

A spoken turn passes through the modules in this order:

1. `route` reads a frame from the socket, and gives it to `RealtimeSession.handle` in `session`.
2. The session validates it with a model from `events`. Audio goes to the `InputAudioBuffer` in
   `input_audio`, which finds the start and the end of the turn with `turn_detection`.
3. The buffer commits the turn as an item of the `Conversation` in `conversation`, and
   `transcription` replaces the item's audio with its text.
4. The session starts a `RealtimeResponse`, in `response`. That makes one request to the pipeline
   from the conversation's `prompt` and the `settings`, and turns its deltas into events.
5. Every event for the client goes into the `Outbox` in `events`, which `route` writes to the
   socket.

To save time, the transcription and the request usually begin in the pause before the turn has
ended. `SpeculativeResponse` in `response` explains that.

`http_routes` creates the client secrets with which a browser opens a session.
"""

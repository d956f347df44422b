"""The `whisper` engine: automatic speech recognition (ASR), for a pipeline's `listener` stage."""

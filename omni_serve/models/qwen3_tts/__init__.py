"""Qwen3-TTS: a codec talker that reads any text, in preset, described and cloned voices."""

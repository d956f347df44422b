"""Voices, from what a caller asks for to what an engine receives.

A `VoiceRequest` says what the caller wants. The `VoiceRegistry` turns it into a `ResolvedVoice`,
with the help of the `VoiceStore`, which keeps uploaded voices in a folder. The `VoiceLoader` then
reads the voice's file, if it has one.
"""

"""Kyutai's Pocket TTS: a small talker whose frames are latents, and a codec after Mimi."""

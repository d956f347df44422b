"""Resampling, encoding and decoding of audio."""

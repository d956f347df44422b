"""Decoding, resampling, levelling and encoding of audio."""

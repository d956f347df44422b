"""Kokoro-82M, cut in two before its generator so that the vocoder can stream."""

"""Piper voices, cut in two after the duration predictor so that the vocoder can stream."""

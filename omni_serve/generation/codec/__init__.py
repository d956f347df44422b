"""Streaming decoders that turn codec frames into samples."""

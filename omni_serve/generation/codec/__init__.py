"""Streaming decoders that turn a neural codec's frames into samples.

`layers` has the parts, `decoder` runs a network of them for many streams at once, and `vocoder`
makes an engine of that. `code2wav` builds the architecture that the Qwen families share.
"""

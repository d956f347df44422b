"""Talkers that read embeddings and make one frame a step: codes of a codec, or a continuous latent.

A family subclasses `FrameEngine`, and `FrameModel` or `CodecModel`. Only `engine` and `utterance`
are read by the front process, and they import no torch.
"""

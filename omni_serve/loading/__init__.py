"""Gets models and users' files into memory: the hub, checkpoints, the disk cache, ONNX sessions."""

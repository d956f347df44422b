"""Building ONNX graphs, and running them on the CPU."""

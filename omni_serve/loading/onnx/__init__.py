"""Building, keeping and running ONNX graphs on the CPU."""

"""A CPU runner for Llama-like models: 8-bit weights and activations on ONNX Runtime."""

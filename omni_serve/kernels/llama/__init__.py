"""A CPU runner for Llama-like models: 8-bit weights and activations, in kernels of its own."""

"""The runner that computes a Llama-like model on the int8 kernels."""

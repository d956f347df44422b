"""A Llama-like decoder on the int8 kernels. `decoder.Int8Decoder` is the entry point."""

"""The parts of a transformer with 8-bit weights and activations."""

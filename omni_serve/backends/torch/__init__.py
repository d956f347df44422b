"""Running transformers' models. Every module here but `args` imports torch."""

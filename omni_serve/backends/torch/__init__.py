"""Running transformers' models. Every module here but `args` and `vocoder` imports torch."""

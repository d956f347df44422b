"""Running transformers' models. Importing any module here imports torch."""

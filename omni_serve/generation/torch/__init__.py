"""Runs transformers' models on torch. Every module here imports torch, except `args`."""

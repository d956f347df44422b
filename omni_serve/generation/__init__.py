"""The generation core, on which thinkers and talkers alike stand.

An engine turns requests into sequences. `Loop` takes each sequence through its life, and a `Runner`
computes its steps. `loader` chooses among the int8 kernels, torch and vLLM.
"""

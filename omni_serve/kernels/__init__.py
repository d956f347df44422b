"""Kernels that LLVM compiles for the processor at hand when a model loads."""

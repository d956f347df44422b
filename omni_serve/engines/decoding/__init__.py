"""What autoregressive engines share: one decoding loop over a swappable model runner.

Only `attention`, `placement` and `torch_runner` import torch.
"""

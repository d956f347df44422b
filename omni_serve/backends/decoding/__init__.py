"""What autoregressive engines share: one decoding loop over a swappable model runner."""

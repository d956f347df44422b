"""What autoregressive engines share: sources of tokens, and what turns tokens into a reply."""

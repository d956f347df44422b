"""From messages to a prompt, and from sampled tokens to a reply's text."""

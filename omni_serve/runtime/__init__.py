"""Processes, routing, scheduling and supervision. Knows the Engine protocol and no engine."""

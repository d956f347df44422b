"""A stage's process: it loads one engine and steps it."""

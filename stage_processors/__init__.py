"""What one stage's output means to the next: one module per model family."""

"""Ways to start a stage's process: on this machine, or on a Ray cluster."""

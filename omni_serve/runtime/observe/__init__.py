"""What operators see: metrics, recent activity, traces, and the description of a pipeline."""

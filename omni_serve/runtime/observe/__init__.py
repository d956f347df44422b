"""What operators see: metrics, recent activity and traces."""

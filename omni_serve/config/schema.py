"""What a user's engine or processor describes its arguments with."""

from omni_serve.types.schema import Count, Section

__all__ = ["Count", "Section"]

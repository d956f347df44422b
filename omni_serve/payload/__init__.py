"""Field declarations, the cutting of a batch into per-request payloads, and their encoding."""

from omni_serve.payload.chunk import Chunk, Payload
from omni_serve.payload.fields import Field, per_request, per_token, shared

__all__ = ["Chunk", "Field", "Payload", "per_request", "per_token", "shared"]

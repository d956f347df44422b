"""Bounds the disk that uploaded recordings take together, while they arrive and are transcribed."""

from omni_serve.config.schema import Limits
from omni_serve.errors import Overloaded

_RETRY_SECONDS = 30.0


class UploadSpace:
    """Each upload may take `max_body_bytes`. Beyond that, all share one longest recording's room.

    A crowd of large uploads therefore fills no disk, and locks no small upload out.
    """

    def __init__(self) -> None:
        self._excess_by_upload: dict[object, int] = {}

    def grow(self, upload: object, size: int, limits: Limits) -> None:
        """Note that an upload has reached `size` bytes, or raise Overloaded."""
        if size <= limits.max_body_bytes:
            return
        self._excess_by_upload[upload] = size - limits.max_body_bytes
        if sum(self._excess_by_upload.values()) > limits.max_transcription_bytes:
            self.release(upload)
            message = "other large uploads take all the room (limits.max_transcription_bytes)"
            raise Overloaded(message, _RETRY_SECONDS)

    def release(self, upload: object) -> None:
        self._excess_by_upload.pop(upload, None)

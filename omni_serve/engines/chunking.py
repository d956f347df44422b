"""Groups a codec talker's frames into chunks: small ones for a quick start, then cheaper ones."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from omni_serve.config.schema import Count, Section
from omni_serve.engines import Context
from omni_serve.payload import Chunk, Payload


class Chunking(Section):
    """The `processor_args` of a processor that uses `growing_chunks`."""

    first_frames: Count = 1
    """The frames in a live request's first chunks. Fewer give earlier audio, and cost more."""
    max_frames: Count = 25
    """The most frames in a chunk. A live request's chunks grow to this size, and a batch request's
    have it from the start."""


def next_chunk_size(args: Chunking, num_sent: int, live: bool) -> int:
    """How many frames make the chunk that follows the first `num_sent`."""
    if not live:
        return args.max_frames
    # At half of what has been sent, a chunk is ready before the client's buffer runs out, as long
    # as the talker is one and a half times as fast as speech.
    return min(args.max_frames, max(args.first_frames, num_sent // 2))


@dataclass
class FrameBuffer:
    """One request's frames that wait to fill a chunk."""

    args: Chunking
    live: bool
    frames: list[np.ndarray] = field(default_factory=list)
    num_sent: int = 0

    def take_chunks(self, flush: bool) -> Iterator[Payload]:
        """Yield the chunks that are full, and with `flush` the rest too."""
        while self.frames:
            size = next_chunk_size(self.args, self.num_sent, self.live)
            if len(self.frames) < size and not flush:
                return
            codes = np.stack(self.frames[:size])
            del self.frames[:size]
            self.num_sent += len(codes)
            yield {"codes": codes}


def growing_chunks(chunk: Chunk, context: Context) -> Iterator[Payload]:
    """Collect the field `codes`, a row for each frame, and yield it in chunks of growing size.

    The processor must declare `sees_pauses`, or the frames that it holds would follow a pause.
    """
    if "frames" not in context.state:
        context.state["frames"] = FrameBuffer(context.args, context.request.live)
    buffer: FrameBuffer = context.state["frames"]
    if chunk.payload:
        buffer.frames.extend(chunk["codes"])
    yield from buffer.take_chunks(flush=chunk.last or chunk.pause > 0)

"""Groups a codec talker's frames into chunks: small ones for a quick start, then cheaper ones."""

from collections.abc import Iterator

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


def growing_chunks(chunk: Chunk, context: Context) -> Iterator[Payload]:
    """Collect the field `codes`, a row for each frame, and yield it in chunks of growing size."""
    args: Chunking = context.args
    frames = context.state.setdefault("frames", [])
    if chunk.payload:
        frames.extend(chunk["codes"])
    while frames:
        num_sent = context.state.get("num_sent", 0)
        size = args.max_frames
        if context.request.live:
            # At half of what has been sent, a chunk is ready before the client's buffer runs out,
            # as long as the talker is one and a half times as fast as speech.
            size = min(size, max(args.first_frames, num_sent // 2))
        if len(frames) < size and not chunk.last:
            return
        yield {"codes": np.stack(frames[:size])}
        context.state["num_sent"] = num_sent + size
        del frames[:size]

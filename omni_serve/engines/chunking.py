"""Groups a codec talker's frames into chunks: small while a listener waits, cheaper later."""

from collections.abc import Iterator

import numpy as np

from omni_serve.config.schema import Count, Section
from omni_serve.engines import Context
from omni_serve.payload import Chunk, Payload


class Chunking(Section):
    first_frames: Count = 1
    max_frames: Count = 25


def growing(chunk: Chunk, context: Context) -> Iterator[Payload]:
    args, state = context.args, context.state
    frames = state.setdefault("frames", [])
    if chunk.payload:
        frames.extend(chunk["codes"])
    while frames:
        sent = state.get("sent", 0)
        # At half of what has been sent, a chunk is ready before the listener runs out as long as
        # the talker is one and a half times as fast as speech.
        size = max(args.first_frames, sent // 2) if context.request.live else args.max_frames
        size = min(size, args.max_frames)
        if len(frames) < size and not chunk.last:
            return
        yield {"codes": np.stack(frames[:size])}
        state["sent"] = sent + size
        del frames[:size]

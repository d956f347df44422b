"""An example of a stage after the vocoder. It makes any voice sound like an old radio."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from omni_serve.config.schema import Section
from omni_serve.engines import ChunkEngine, Context, Task, processor
from omni_serve.payload import Chunk, Payload, per_request


@processor(needs=["audio", "sample_rate"], gives=["samples", "rate"])
def vocoder2radio(chunk: Chunk, context: Context) -> Iterator[Payload]:
    if chunk.payload:  # The last chunk may only say that the stream is over.
        yield {"samples": chunk["audio"], "rate": chunk["sample_rate"]}


class Radio(ChunkEngine):
    class Args(Section):
        hiss: float = Field(default=0.01, ge=0, description="The level of the added noise.")

    inputs = ("samples", "rate")
    outputs = {"audio": per_request(), "sample_rate": per_request()}
    settings = frozenset()

    def process(self, payload: Payload, task: Task) -> Payload:
        random = np.random.default_rng([task.request.seed, task.index])
        noise = random.standard_normal(len(payload["samples"]), np.float32)
        audio = np.clip(3 * payload["samples"] + self.args.hiss * noise, -0.5, 0.5)
        return {"audio": audio, "sample_rate": payload["rate"]}

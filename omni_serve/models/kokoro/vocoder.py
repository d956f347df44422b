"""Kokoro's second half, the generator, which is nine tenths of the work.

It normalises every layer over the whole sentence, so only a whole sentence comes out exactly.
Chunks that are each normalised for themselves jump in loudness and colour. So where a listener
cannot wait for the whole, the means and variances are estimated once, from a sample of the
sentence's frames, and all its chunks use them. Those join without a seam.
"""

from collections.abc import Callable, Generator
from functools import cache

import numpy as np
from pydantic import Field

from omni_serve.audio.level import level
from omni_serve.backends.onnx.engine import SPEECH
from omni_serve.engines import Task
from omni_serve.models.kokoro.engine import FRAME, SAMPLE_RATE, KokoroHalf
from omni_serve.payload import Payload
from omni_serve.types.schema import Section

_SHORT, _LONG = 110, 320
"""A sentence of few frames always runs whole, and one of many never: it would hold up others."""
_FIRST_CHUNK, _LARGEST_CHUNK = 32, 160
_CONTEXT = 4
"""The frames on each side that a chunk's samples depend on."""
_SAMPLED_PAIRS = 24
_ESTIMATE_GAIN = 0.88
"""The sample's own seams bias the estimate, which makes the audio about 1 dB louder."""

Statistics = list[np.ndarray]


class Vocoder(KokoroHalf):
    class Args(Section):
        gain: float = Field(default=1.0, gt=0)

    inputs = ("frames", "pause", "words", "warnings")
    outputs = SPEECH
    model_from_source = True

    def load(self) -> None:
        from omni_serve.models.kokoro.graph import vocoder_graph

        self._session = self.open_half(vocoder_graph)
        self._given = [i.name for i in self._session.get_inputs() if i.name.endswith("/given")]

    def process(self, payload: Payload, task: Task) -> Generator[Payload, None, Payload]:
        frames, live, sent = payload["frames"], task.request.live, task.state.get("sent", 0)
        start, end, total = frames["start"], frames["end"], len(frames["energy"])
        task.state["sent"] = sent + end - start
        # What a listener has been sent stands in for their reserve, which depends on timing.
        whole = total <= (min(max(_SHORT, sent // 2), _LONG) if live else _LONG)
        statistics = cache(lambda: self._generate(frames, _sample(frames))[1])
        notes = {"words": payload["words"], "warnings": payload["warnings"]}
        while not whole:
            size = min(_FIRST_CHUNK + sent // 2, _LARGEST_CHUNK) if live else _LONG
            if end - start <= size + _FIRST_CHUNK // 2:
                break
            yield {} if task.skip else notes | self._chunk(frames, start, start + size, statistics)
            start, sent, notes = start + size, sent + size, {}
        last = self._chunk(frames, start, end, None if whole else statistics)
        last["audio"] = np.pad(last["audio"], (0, round(payload["pause"] * SAMPLE_RATE)))
        return notes | last

    def _chunk(
        self, frames: Payload, start: int, end: int, statistics: Callable[[], Statistics] | None
    ) -> Payload:
        total, audio = len(frames["energy"]), np.zeros(0, np.float32)
        if statistics:
            rows = np.arange(max(0, start - _CONTEXT), min(total, end + _CONTEXT))
            audio = self._generate(frames, rows, statistics())[0] * _ESTIMATE_GAIN
            start, end = start - rows[0], end - rows[0]
        elif total:
            audio = self._generate(frames, np.arange(total))[0]
        audio = level(audio[start * FRAME : end * FRAME], self.args.gain)
        return {"audio": audio, "sample_rate": SAMPLE_RATE}

    def _generate(
        self, frames: Payload, rows: np.ndarray, statistics: Statistics | None = None
    ) -> tuple[np.ndarray, Statistics]:
        unused = [np.zeros(1, np.float32)] * len(self._given)
        inputs = {
            "features": frames["features"][:, rows].reshape(1, -1, 2 * len(rows)),
            "source": frames["source"][rows].reshape(1, 1, -1),
            "style": frames["style"],
            "fixed": np.array([statistics is not None]),
            **dict(zip(self._given, statistics or unused, strict=True)),
        }
        waveform, *used = self._session.run(None, inputs)
        return waveform[0], used


def _sample(frames: Payload) -> np.ndarray:
    """Pairs of frames with the sentence's own shares of voiced and unvoiced, loud and silent."""
    pairs = np.arange(len(frames["energy"]) // 2 * 2).reshape(-1, 2)
    # Where the voice rests, the source that carries the pitch is flat.
    voiced = frames["source"][pairs].reshape(len(pairs), 4, -1).std(axis=2) > 1e-4
    order = np.lexsort((frames["energy"][pairs].mean(axis=1), voiced.mean(axis=1) > 0.5))
    chosen = (np.arange(_SAMPLED_PAIRS) + 0.5) * len(pairs) / _SAMPLED_PAIRS
    return pairs[order[chosen.astype(int)]].ravel()

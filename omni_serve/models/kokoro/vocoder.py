"""Kokoro's second half, the generator, which is nine tenths of the work.

It normalises every layer over the whole sentence, so only a whole sentence comes out exactly.
Chunks that are each normalised for themselves jump in loudness and colour. So where a listener
cannot wait for the whole, the means and variances are estimated once, from a sample of the
sentence's frames, and all its chunks use them. Those join without a seam.
"""

from dataclasses import dataclass

import numpy as np
from pydantic import Field

from omni_serve.audio.level import level
from omni_serve.engines import Job, Output, Setup
from omni_serve.models.kokoro.engine import FRAME, SAMPLE_RATE, KokoroEngine, Speech
from omni_serve.payload import Payload, per_request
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


@dataclass
class _Progress:
    before: int = 0
    """The frames sent of earlier sentences."""
    within: int = 0
    statistics: Statistics | None = None


class Vocoder(KokoroEngine):
    class Args(Section):
        gain: float = Field(default=1.0, gt=0)

    inputs = ("frames", "pause", "words", "warnings")
    outputs = {
        "audio": per_request(),
        "sample_rate": per_request(),
        "words": per_request("sometimes"),
        "warnings": per_request("sometimes"),
    }
    model_from_source = True

    def __init__(self, setup: Setup) -> None:
        from omni_serve.models.kokoro.graph import vocoder_graph

        super().__init__(setup)
        self._gain = self.Args.model_validate(setup.stage.engine_args).gain
        self._session = self.load(vocoder_graph)
        self._given = [i.name for i in self._session.get_inputs() if i.name.endswith("/given")]

    def open(self, job: Job) -> None:
        progress = _Progress(*job.sent[-1]) if job.sent else _Progress()
        self.speeches[job.request.id] = Speech(job, state=progress)

    def add(self, id: str, payload: Payload) -> None:
        self.speeches[id].waiting.append(payload)

    def advance(self, id: str, speech: Speech, output: Output) -> Payload:
        sentence, progress = speech.waiting[0], speech.state
        frames = sentence["frames"]
        made: Payload = {"sample_rate": SAMPLE_RATE}
        if progress.within == 0:
            made |= {"words": sentence["words"], "warnings": sentence["warnings"]}
        audio = self._next_chunk(frames, progress, speech.job.request.live)
        progress.within += len(audio) // FRAME
        if progress.within == frames["end"] - frames["start"]:
            audio = np.pad(audio, (0, round(sentence["pause"] * SAMPLE_RATE)))
            speech.state = progress = _Progress(progress.before + progress.within)
            speech.waiting.popleft()
            if not speech.waiting:
                output.resting.add(id)
        output.marks[id] = progress.before, progress.within
        return made | {"audio": level(audio, self._gain)}

    def _next_chunk(self, frames: Payload, progress: _Progress, live: bool) -> np.ndarray:
        start, end = frames["start"] + progress.within, frames["end"]
        if start == end:
            return np.zeros(0, np.float32)
        total = len(frames["energy"])
        # What a listener has been sent stands in for their reserve, which depends on timing.
        if total <= (min(max(_SHORT, progress.before // 2), _LONG) if live else _LONG):
            return self._generate(frames, np.arange(total))[0][start * FRAME : end * FRAME]
        if progress.statistics is None:
            progress.statistics = self._generate(frames, _sample(frames))[1]
        growing = _FIRST_CHUNK + (progress.before + progress.within) // 2
        size = min(growing, _LARGEST_CHUNK) if live else _LONG
        if end - start > size + _FIRST_CHUNK // 2:
            end = start + size
        rows = np.arange(max(0, start - _CONTEXT), min(total, end + _CONTEXT))
        audio = self._generate(frames, rows, progress.statistics)[0]
        return audio[(start - rows[0]) * FRAME : (end - rows[0]) * FRAME] * _ESTIMATE_GAIN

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

"""Kokoro's second half, the generator, which is most of the work.

It normalises every layer over the whole sentence, so only a whole sentence comes out exactly.
Chunks that are each normalised for themselves jump in loudness and colour. So where a listener
cannot wait for the whole, the means and variances are estimated once, from a sample of the
sentence's frames, and all its chunks use them. Those join without a seam.
"""

from collections.abc import Callable, Generator
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from omni_serve.audio.level import level
from omni_serve.config.schema import Section
from omni_serve.engines import Task
from omni_serve.engines.onnx_engine import SPEECH
from omni_serve.models.kokoro.engine import FRAME, SAMPLE_RATE, KokoroHalf
from omni_serve.payload import Payload

_SHORT, _LONG = 110, 320
"""A sentence of few frames always runs whole, and one of many never: it would hold up others."""
_FIRST_CHUNK, _LARGEST_CHUNK = 20, 160
_CONTEXT = 4
"""The frames on each side that a chunk's samples depend on."""
_RUNS, _RUN = 10, 4
"""The sample is so many runs of so many frames."""
_ESTIMATE_GAIN = 0.88
"""The sample's own seams bias the estimate, which makes the audio about 1 dB louder."""
_UNHEARD, _RUN_UP = 1e-3, 120
"""A request's audio begins so many samples before the first that is louder than this."""


class Vocoder(KokoroHalf):
    class Args(Section):
        gain: float = Field(default=1.0, gt=0)

    inputs = ("frames", "pause", "words", "warnings")
    outputs = SPEECH
    model_from_source = True

    def load(self) -> None:
        from omni_serve.models.kokoro.generator import Generator

        self._generator = Generator(self.open_graph(), self.is_exact("generator"))

    def process(self, payload: Payload, task: Task) -> Generator[Payload, None, Payload]:
        frames, live, sent = payload["frames"], task.request.live, task.state.get("sent", 0)
        start, end, total = frames["start"], frames["end"], len(frames["energy"])
        task.state["sent"] = sent + end - start
        # What a listener has been sent stands in for their reserve, which depends on timing.
        whole = total <= (min(max(_SHORT, sent // 2), _LONG) if live else _LONG)
        estimate = None if whole else cache(lambda: self._estimate(frames, task))
        notes = {"words": payload["words"], "warnings": payload["warnings"]}
        while not whole:
            size = min(_FIRST_CHUNK + sent // 2, _LARGEST_CHUNK) if live else _LONG
            if end - start <= size + _FIRST_CHUNK // 2:
                break
            part = slice(start, start + size)
            chunk = {} if task.skip else notes | self._chunk(frames, part, estimate, task)
            yield self._opening(chunk) if chunk and not sent else chunk
            start, sent, notes = start + size, sent + size, {}
        last = self._chunk(frames, slice(start, end), estimate, task)
        last["audio"] = np.pad(last["audio"], (0, round(payload["pause"] * SAMPLE_RATE)))
        return notes | last if sent else self._opening(notes | last)

    def _opening(self, chunk: Payload) -> Payload:
        """The talker can only guess where the sound begins, and errs by up to 0.15 s of silence."""
        onset = int(np.argmax(np.r_[np.abs(chunk["audio"]) > _UNHEARD * self.args.gain, False]))
        cut = max(0, onset - _RUN_UP)
        words = [
            [word, *(max(0.0, time - cut / SAMPLE_RATE) for time in times)]
            for word, *times in chunk["words"]
        ]
        return chunk | {"audio": chunk["audio"][cut:], "words": words}

    def _chunk(
        self, frames: Payload, part: slice, estimate: Callable[[], dict] | None, task: Task
    ) -> Payload:
        audio = np.zeros(0, np.float32)
        if estimate:
            first = max(0, part.start - _CONTEXT)
            rows = slice(first, part.stop + _CONTEXT)
            wanted = slice(part.start - first, part.stop - first)
            audio = self._generate(frames, rows, estimate(), task, wanted) * _ESTIMATE_GAIN
        elif part.stop:
            audio = self._generate(frames, slice(None), {}, task)
            audio = audio[part.start * FRAME : part.stop * FRAME]
        return {"audio": level(audio, self.args.gain), "sample_rate": SAMPLE_RATE}

    def _estimate(self, frames: Payload, task: Task) -> dict:
        statistics: dict = {}
        self._generate(frames, _sample(frames["features"]), statistics, task)
        return statistics

    def _generate(
        self,
        frames: Payload,
        rows: slice | np.ndarray,
        statistics: dict,
        task: Task,
        wanted: slice = slice(None),
    ) -> np.ndarray:
        features, source = frames["features"][rows], frames["source"][rows]
        style = frames["style"][0]
        return self._generator(features, source, style, statistics, task.threads, wanted)


def _sample(features: np.ndarray) -> np.ndarray:
    """Runs of frames whose features have nearly the means and variances of the sentence's."""
    x = np.maximum(features, features / 10)  # as the generator reads them
    x -= x.mean(axis=(0, 1))
    moments = [moment - moment.mean(axis=0) for moment in (x.mean(axis=1), (x * x).mean(axis=1))]
    of_frames = np.hstack([moment / np.linalg.norm(moment) for moment in moments])
    errors = sliding_window_view(of_frames, _RUN, axis=0).sum(axis=2)
    sizes = (errors * errors).sum(axis=1)
    chosen: list[np.intp] = []
    # Each run is the one that best cancels the others' errors, and is chosen again twice.
    for _ in range(3 * _RUNS):
        others = chosen[1 - _RUNS :]
        chosen = [*others, np.argmin(sizes + 2 * (errors @ errors[others].sum(axis=0)))]
    return (np.sort(chosen)[:, None] + np.arange(_RUN)).ravel()

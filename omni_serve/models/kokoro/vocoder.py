"""Kokoro's second half, the generator, which is most of the work.

The generator normalises every layer over the whole sentence, so only a whole sentence comes out
exactly. Chunks that are each normalised by themselves jump in loudness and colour. So where a
stream cannot wait for the whole, the means and variances are estimated once, from a sample of the
sentence's frames, and all its chunks use them. Those chunks join without a seam.
"""

from collections.abc import Generator
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from omni_serve.audio.level import apply_gain
from omni_serve.config.schema import Section
from omni_serve.engines import Task
from omni_serve.engines.onnx_engine import VOCODER_OUTPUTS
from omni_serve.models.kokoro.engine import FRAME_SAMPLES, SAMPLE_RATE, KokoroEngine
from omni_serve.payload import Payload

if TYPE_CHECKING:
    from omni_serve.models.kokoro import generator

_ALWAYS_WHOLE_FRAMES = 110
"""A sentence of up to this many frames is never cut into chunks."""
_MAX_STEP_FRAMES = 320
"""A sentence of more frames than this is always cut, since it would hold up other requests."""
_FIRST_CHUNK_FRAMES = 20
_MAX_LIVE_CHUNK_FRAMES = 160
_MIN_REMAINDER_FRAMES = 10
"""A remainder of no more than this joins the chunk before it."""
_CONTEXT_FRAMES = 4
"""A chunk's samples depend on this many frames on each side of it."""

# The statistics are estimated from so many runs of so many consecutive frames.
_SAMPLE_RUNS = 10
_RUN_FRAMES = 4
_ESTIMATE_GAIN = 0.88
"""The seams between those runs bias the estimate, which makes the audio about 1 dB louder."""

_AUDIBLE_LEVEL = 1e-3
_LEAD_IN_SAMPLES = 120
"""A request's audio begins this many samples before its first audible one."""


class KokoroVocoderArgs(Section):
    gain: float = Field(default=1.0, gt=0, description="A fixed gain, before a soft limiter.")


class KokoroVocoder(KokoroEngine):
    Args = KokoroVocoderArgs
    args: KokoroVocoderArgs
    inputs = ("frames", "pause", "words", "warnings")
    outputs = VOCODER_OUTPUTS
    model_from_source = True

    def load(self) -> None:
        from omni_serve.models.kokoro import generator

        self._generator = generator.KokoroGenerator(
            self.open_graph(), self.runs_in_float32("generator")
        )

    def process(self, payload: Payload, task: Task) -> Generator[Payload, None, Payload]:
        frames = payload["frames"]
        frames_sent = task.state.get("frames_sent", 0)
        task.state["frames_sent"] = frames_sent + frames["end"] - frames["start"]
        is_whole = len(frames["energy"]) <= _max_whole_frames(frames_sent, task.request.live)
        spans = [range(frames["start"], frames["end"])]
        if not is_whole:
            spans = _plan_chunks(spans[0], frames_sent, task.request.live)
        sentence = _SentenceSynthesizer(self._generator, frames, is_whole)

        def make_chunk(span: range) -> Payload:
            audio = apply_gain(sentence.samples(span, task.threads), self.args.gain)
            if span is spans[-1]:
                audio = np.pad(audio, (0, round(payload["pause"] * SAMPLE_RATE)))
            chunk = {"audio": audio, "sample_rate": SAMPLE_RATE}
            if span is spans[0]:
                chunk["words"] = payload["words"]
                chunk["warnings"] = payload["warnings"]
                if not frames_sent:
                    return self._trim_leading_silence(chunk)
            return chunk

        for span in spans[:-1]:
            # After a crash, a chunk that was sent already is left out, so it is not computed.
            yield {} if task.skip else make_chunk(span)
        return make_chunk(spans[-1])

    def _trim_leading_silence(self, chunk: Payload) -> Payload:
        """The talker can only guess where the sound begins, and errs by up to 0.15 s of silence."""
        audible = np.flatnonzero(np.abs(chunk["audio"]) > _AUDIBLE_LEVEL * self.args.gain)
        if not len(audible):
            return chunk
        num_trimmed = max(0, int(audible[0]) - _LEAD_IN_SAMPLES)
        seconds = num_trimmed / SAMPLE_RATE
        words = [
            [word, max(0.0, start - seconds), max(0.0, end - seconds)]
            for word, start, end in chunk["words"]
        ]
        return chunk | {"audio": chunk["audio"][num_trimmed:], "words": words}


def _max_whole_frames(frames_sent: int, live: bool) -> int:
    """The longest sentence that is generated in one piece.

    Here and in `_plan_chunks`, a live stream can wait longer the more audio it has buffered. What
    it has been sent stands in for that, so that the samples do not depend on timing.
    """
    if not live:
        return _MAX_STEP_FRAMES
    return min(max(_ALWAYS_WHOLE_FRAMES, frames_sent // 2), _MAX_STEP_FRAMES)


def _plan_chunks(frames: range, frames_sent: int, live: bool) -> list[range]:
    """Cut a sentence's frames into chunks. Those of a live stream start small and grow."""
    chunks: list[range] = []
    while True:
        size = _MAX_STEP_FRAMES
        if live:
            size = min(_FIRST_CHUNK_FRAMES + frames_sent // 2, _MAX_LIVE_CHUNK_FRAMES)
        if len(frames) <= size + _MIN_REMAINDER_FRAMES:
            return [*chunks, frames]
        chunks.append(frames[:size])
        frames = frames[size:]
        frames_sent += size


class _SentenceSynthesizer:
    """Makes one sentence's samples: whole and exactly, or in chunks from estimated statistics."""

    def __init__(self, model: "generator.KokoroGenerator", frames: Payload, is_whole: bool) -> None:
        self._model = model
        self._frames = frames
        self._is_whole = is_whole
        self._estimate: generator.NormStatistics = {}

    def samples(self, span: range, threads: int) -> np.ndarray:
        if not span:
            return np.zeros(0, np.float32)
        if self._is_whole:
            audio = self._generate(slice(None), {}, threads)
            return audio[span.start * FRAME_SAMPLES : span.stop * FRAME_SAMPLES]

        if not self._estimate:
            sample = _representative_frames(self._frames["features"])
            self._generate(sample, self._estimate, threads)
        context_start = max(0, span.start - _CONTEXT_FRAMES)
        with_context = slice(context_start, span.stop + _CONTEXT_FRAMES)
        wanted = slice(span.start - context_start, span.stop - context_start)
        return self._generate(with_context, self._estimate, threads, wanted) * _ESTIMATE_GAIN

    def _generate(
        self,
        rows: slice | np.ndarray,
        statistics: "generator.NormStatistics",
        threads: int,
        wanted: slice = slice(None),
    ) -> np.ndarray:
        features = self._frames["features"][rows]
        source = self._frames["source"][rows]
        style = self._frames["style"][0]
        return self._model(features, source, style, statistics, threads, wanted)


def _representative_frames(features: np.ndarray) -> np.ndarray:
    """The indices of a few runs of frames with nearly the means and variances of the sentence."""
    # The generator reads the features through a leaky ReLU.
    x = np.maximum(features, features / 10)
    x -= x.mean(axis=(0, 1))
    deviations = []
    for moment in (x.mean(axis=1), (x * x).mean(axis=1)):
        deviation = moment - moment.mean(axis=0)
        deviations.append(deviation / np.linalg.norm(deviation))
    run_errors = sliding_window_view(np.hstack(deviations), _RUN_FRAMES, axis=0).sum(axis=2)
    squared_errors = (run_errors * run_errors).sum(axis=1)

    # Each run is the one that best cancels the errors of the others, and is chosen three times.
    starts: list[np.intp] = []
    for _ in range(3 * _SAMPLE_RUNS):
        others = starts[1 - _SAMPLE_RUNS :]
        error_of_others = run_errors[others].sum(axis=0)
        best = np.argmin(squared_errors + 2 * (run_errors @ error_of_others))
        starts = [*others, best]
    return (np.sort(starts)[:, None] + np.arange(_RUN_FRAMES)).ravel()

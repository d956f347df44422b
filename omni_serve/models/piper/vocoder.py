"""Piper's second half. It adds the request's noise, and streams the flow and the decoder."""

from collections.abc import Generator

import numpy as np
from pydantic import Field

from omni_serve.audio.level import apply_gain
from omni_serve.config.schema import Count, Section
from omni_serve.engines import Task
from omni_serve.engines.onnx_engine import VOCODER_OUTPUTS
from omni_serve.models.piper.engine import PiperEngine, open_half
from omni_serve.models.piper.voice import VoiceFiles
from omni_serve.payload import Payload

_DEFAULT_NOISE_SCALE = 0.667
_MAX_DOUBLINGS = 16
_NOISE_STREAM = 1
"""It ends the seed of a sentence's noise, so that the talker's noise is independent of it."""


class PiperVocoderModel:
    """One voice's flow and decoder, as `make_streaming` has rewritten them."""

    def __init__(self, files: VoiceFiles, threads: int = 1) -> None:
        self.sessions, metadata = open_half("vocoder", files, threads)
        self.initial_states = {
            name: np.zeros(shape, np.float32) for name, shape in metadata["states"].items()
        }
        self.lookahead: int = metadata["lookahead"]
        """How many frames the audio lags behind the latents."""
        self.speaker_input = files.speaker_input
        self.sample_rate: int = files.config["audio"]["sample_rate"]
        inference = files.config.get("inference", {})
        self.noise_scale: float = inference.get("noise_scale", _DEFAULT_NOISE_SCALE)


class SentenceDecoder:
    """Decodes one of the talker's sentences, a chunk at a time."""

    def __init__(
        self, model: PiperVocoderModel, sentence: Payload, random: np.random.Generator
    ) -> None:
        self._model = model
        self._sentence = sentence
        self._random = random
        durations = sentence["durations"]
        self._phoneme_of_frame = np.repeat(np.arange(len(durations)), durations)
        self._states = model.initial_states
        self._frames_read = 0

    @property
    def frames_left(self) -> int:
        return len(self._phoneme_of_frame) - self._frames_read

    @property
    def done(self) -> bool:
        return not self.frames_left

    def next(self, num_frames: int, threads: int = 1) -> np.ndarray:
        """Return the samples of about `num_frames` more frames."""
        if self.done:
            return np.zeros(0, np.float32)
        model = self._model
        is_first = self._frames_read == 0
        if is_first:
            num_frames += model.lookahead
        phonemes = self._phoneme_of_frame[self._frames_read : self._frames_read + num_frames]
        self._frames_read += len(phonemes)

        means = self._sentence["means"][phonemes]
        scales = np.exp(self._sentence["log_scales"][phonemes])
        # Noise is drawn frame by frame, so it is the same however the sentence is cut.
        noise = self._random.standard_normal(means.shape, np.float32)
        inputs = {
            "latents": means + noise * scales * np.float32(model.noise_scale),
            "first": np.array([is_first]),
            "last": np.array([self.done]),
            **self._states,
            **model.speaker_input,
        }
        audio, *states = model.sessions.using(threads).run(None, inputs)
        self._states = dict(zip(self._states, states, strict=True))
        return audio.ravel()


class PiperVocoderArgs(Section):
    first_chunk_frames: Count = Field(
        default=16,
        description="The size of a live request's first chunk, in frames of about 12 ms. Each "
        "chunk is twice as long as the last, up to `chunk_frames`.",
    )
    chunk_frames: Count = Field(
        default=64,
        description="The size of the largest chunk, and of a batch request's chunks. The samples "
        "are the same at any size, up to rounding.",
    )
    gain: float = Field(default=2.0, gt=0, description="A fixed gain, before a soft limiter.")


class PiperVocoder(PiperEngine[PiperVocoderModel]):
    """Makes one chunk of audio a step. A sentence's last chunk ends with its pause."""

    Args = PiperVocoderArgs
    args: PiperVocoderArgs
    inputs = ("means", "log_scales", "durations", "sentence", "pause", "words", "warnings")
    optional_inputs = ("voice",)
    outputs = VOCODER_OUTPUTS
    model_from_source = True

    def load_model(self, files: VoiceFiles, threads: int) -> PiperVocoderModel:
        return PiperVocoderModel(files, threads)

    def cost(self, payload: Payload, task: Task) -> int:
        frames_left = task.state.get("frames_left", 0)
        if frames_left:
            return min(frames_left, self.args.chunk_frames)
        # A sentence's first chunk costs the most, since it includes the lookahead.
        return self.args.chunk_frames + 1

    def process(self, payload: Payload, task: Task) -> Generator[Payload, None, Payload]:
        model: PiperVocoderModel = task.voice
        random = np.random.default_rng([task.request.seed, payload["sentence"], _NOISE_STREAM])
        decoder = SentenceDecoder(model, payload, random)
        chunk = {"words": payload["words"], "warnings": payload["warnings"]}
        while True:
            num_chunks = task.state.get("chunks", 0)  # It counts over all of a request's sentences.
            samples = decoder.next(self._chunk_frames(num_chunks, task.request.live), task.threads)
            task.state.update(chunks=num_chunks + 1, frames_left=decoder.frames_left)
            chunk["audio"] = apply_gain(samples, self.args.gain)
            chunk["sample_rate"] = model.sample_rate
            if decoder.done:
                pause_samples = round(payload["pause"] * model.sample_rate)
                chunk["audio"] = np.pad(chunk["audio"], (0, pause_samples))
                return chunk
            yield chunk
            chunk = {}

    def _chunk_frames(self, num_chunks: int, live: bool) -> int:
        """The size of a request's next chunk. A live one starts small, to be heard sooner."""
        if not live:
            return self.args.chunk_frames
        doubled = self.args.first_chunk_frames * 2 ** min(num_chunks, _MAX_DOUBLINGS)
        return min(doubled, self.args.chunk_frames)

"""Piper's second half. It adds the request's noise, and streams the flow and the decoder."""

import math
import pickle
from collections.abc import Generator
from pathlib import Path

import numpy as np
from pydantic import Field

from omni_serve.audio.level import apply_gain
from omni_serve.config.schema import Count, Section
from omni_serve.engines import Task
from omni_serve.engines.onnx_engine import VOCODER_OUTPUTS
from omni_serve.loading import disk_cache
from omni_serve.models.piper.engine import PiperEngine
from omni_serve.models.piper.streaming import Block, BlockStream, Reader
from omni_serve.models.piper.voice import VoiceFiles
from omni_serve.payload import Payload

_DEFAULT_NOISE_SCALE = 0.667
_MAX_DOUBLINGS = 16
_FIRST_WINDOW_FRAMES = 16
_MAX_WINDOW_FRAMES = 64
"""A sentence is computed in windows that double up to this size. They do not depend on its chunks,
so neither does the rounding of its samples."""
_NOISE_STREAM = 1
"""It ends the seed of a sentence's noise, so that the talker's noise is independent of it."""


class PiperVocoderModel:
    """One voice's flow and decoder."""

    def __init__(self, files: VoiceFiles, float32: bool = False) -> None:
        """Without `float32`, it multiplies in int16 on processors where that is faster."""
        # This imports LLVM, which a process that only checks a pipeline does not need.
        from omni_serve.kernels.convolution_kernel import PROCESSOR

        def build() -> bytes:
            # This imports onnx, which is slow, and is not needed when the blocks are cached.
            from omni_serve.models.piper.conversion import convert

            return pickle.dumps(convert(files.graph, float32), pickle.HIGHEST_PROTOCOL)

        description = f"vocoder {float32} {PROCESSOR} {np.__version__}"
        key = disk_cache.key(description, [files.graph], Path(__file__).parent)
        self.blocks: list[Block] = pickle.loads(disk_cache.get_or_build(key, build))
        for block in self.blocks:
            block.prepare(files.speaker_input)
        self.samples_per_frame = math.prod(block.upsampling for block in self.blocks)
        self.sample_rate: int = files.config["audio"]["sample_rate"]
        inference = files.config.get("inference", {})
        self.noise_scale: float = inference.get("noise_scale", _DEFAULT_NOISE_SCALE)


class _Latents:
    """A sentence's latents, whose noise is drawn frame by frame as they are first read."""

    def __init__(self, sentence: Payload, noise_scale: float, random: np.random.Generator) -> None:
        self._means = sentence["means"]
        self._scales = np.exp(sentence["log_scales"]) * np.float32(noise_scale)
        self._random = random
        durations = sentence["durations"]
        self._phoneme_of_frame = np.repeat(np.arange(len(durations)), durations)
        self._rows = np.empty((len(self._phoneme_of_frame), self._means.shape[1]), np.float32)
        self._num_drawn = 0

    def read(self, start: int, stop: int, threads: int) -> np.ndarray:
        new = slice(self._num_drawn, stop)
        phonemes = self._phoneme_of_frame[new]
        noise = self._random.standard_normal(self._rows[new].shape, np.float32)
        self._rows[new] = self._means[phonemes] + noise * self._scales[phonemes]
        self._num_drawn += len(phonemes)
        return self._rows[start:stop]


class SentenceDecoder:
    """Decodes one of the talker's sentences, a chunk at a time."""

    def __init__(
        self, model: PiperVocoderModel, sentence: Payload, random: np.random.Generator
    ) -> None:
        self._model = model
        self._num_frames = int(sentence["durations"].sum())
        self._frames_computed = 0
        self._frames_read = 0
        self._unread = np.zeros(0, np.float32)

        self._read_samples: Reader = _Latents(sentence, model.noise_scale, random).read
        length = self._num_frames
        for block in model.blocks:
            self._read_samples = BlockStream(block, self._read_samples, length).read
            length *= block.upsampling

    @property
    def frames_left(self) -> int:
        return self._num_frames - self._frames_read

    @property
    def done(self) -> bool:
        return not self.frames_left

    def next(self, num_frames: int, threads: int = 1) -> np.ndarray:
        """Return the samples of `num_frames` more frames, or of as many as are left."""
        frame_size = self._model.samples_per_frame
        num_frames = min(num_frames, self.frames_left)
        self._frames_read += num_frames
        pieces = [self._unread]
        while self._frames_computed < self._frames_read:
            start = self._frames_computed
            size = min(start + _FIRST_WINDOW_FRAMES, _MAX_WINDOW_FRAMES)
            stop = min(start + size, self._num_frames)
            pieces.append(self._read_samples(start * frame_size, stop * frame_size, threads))
            self._frames_computed = stop
        samples, self._unread = np.split(np.concatenate(pieces), [num_frames * frame_size])
        return samples


class PiperVocoderArgs(Section):
    first_chunk_frames: Count = Field(
        default=16,
        description="The size of a live request's first chunk, in frames of about 12 ms. Each "
        "chunk is twice as long as the last, up to `chunk_frames`.",
    )
    chunk_frames: Count = Field(
        default=64,
        description="The size of the largest chunk, and of a batch request's chunks. The samples "
        "are the same at any size.",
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
        from omni_serve.kernels import int16
        from omni_serve.kernels.convolution_kernel import PROCESSOR

        float32 = self.setup.stage.dtype == "float32"
        if not float32 and int16.instruction(PROCESSOR):
            self.dtype = "int16"
        return PiperVocoderModel(files, float32)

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

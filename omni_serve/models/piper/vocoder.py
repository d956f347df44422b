"""Piper's second half: adds the request's noise, and streams the flow and the decoder."""

from collections.abc import Generator

import numpy as np
from pydantic import Field

from omni_serve.audio.level import level
from omni_serve.config.schema import Count, Section
from omni_serve.engines import Task
from omni_serve.engines.onnx_engine import SPEECH
from omni_serve.models.piper.engine import PiperHalf, open_half
from omni_serve.models.piper.voice import VoiceFiles
from omni_serve.payload import Payload


class VocoderModel:
    def __init__(self, files: VoiceFiles, threads: int = 1) -> None:
        self.sessions, facts = open_half("vocoder", files, threads)
        self.states = {name: np.zeros(shape, np.float32) for name, shape in facts["states"].items()}
        self.lookahead: int = facts["lookahead"]
        self.speaker = files.speaker
        self.sample_rate: int = files.settings["audio"]["sample_rate"]
        self.noise_scale: float = files.settings.get("inference", {}).get("noise_scale", 0.667)


class Decoding:
    """One sentence on its way through the model."""

    def __init__(self, model: VocoderModel, sentence: Payload, random: np.random.Generator) -> None:
        self._model, self._sentence, self._random = model, sentence, random
        self._phonemes = np.repeat(np.arange(len(sentence["durations"])), sentence["durations"])
        self._states = model.states
        self._at = 0

    @property
    def frames_left(self) -> int:
        return len(self._phonemes) - self._at

    @property
    def done(self) -> bool:
        return not self.frames_left

    def next(self, frames: int, threads: int = 1) -> np.ndarray:
        """The samples of about this many more frames."""
        if self.done:
            return np.zeros(0, np.float32)
        model, first = self._model, self._at == 0
        rows = self._phonemes[self._at : self._at + frames + first * model.lookahead]
        self._at += len(rows)
        means, log_scales = self._sentence["means"][rows], self._sentence["log_scales"][rows]
        # Noise is drawn frame by frame, so it is the same however the sentence is cut.
        noise = self._random.standard_normal(means.shape, np.float32)
        latents = means + noise * np.exp(log_scales) * np.float32(model.noise_scale)
        inputs = {
            "latents": latents,
            "first": np.array([first]),
            "last": np.array([self.done]),
        }
        audio, *states = model.sessions.using(threads).run(
            None, inputs | self._states | model.speaker
        )
        self._states = dict(zip(self._states, states, strict=True))
        return audio.ravel()


class Vocoder(PiperHalf):
    class Args(Section):
        first_chunk_frames: Count = 16
        """A frame is about 12 ms. Each chunk is twice the last, up to `chunk_frames`."""
        chunk_frames: Count = 64
        gain: float = Field(default=2.0, gt=0)

    inputs = ("means", "log_scales", "durations", "sentence", "pause", "words", "warnings")
    optional_inputs = ("voice",)
    outputs = SPEECH
    Model = VocoderModel
    model_from_source = True

    def cost(self, payload: Payload, task: Task) -> int:
        most = self.args.chunk_frames  # and a sentence's first chunk includes the lookahead
        return min(task.state.get("frames_left", 0), most) or most + 1

    def process(self, payload: Payload, task: Task) -> Generator[Payload, None, Payload]:
        random = np.random.default_rng([task.request.seed, payload["sentence"], 1])
        decoding, rate = Decoding(task.voice, payload, random), task.voice.sample_rate
        notes = {"words": payload["words"], "warnings": payload["warnings"]}
        while True:
            count, most = task.state.get("chunks", 0), self.args.chunk_frames
            growing = self.args.first_chunk_frames << min(count, 16)
            frames = min(growing, most) if task.request.live else most
            audio = level(decoding.next(frames, task.threads), self.args.gain)
            task.state.update(chunks=count + 1, frames_left=decoding.frames_left)
            if decoding.done:
                audio = np.pad(audio, (0, round(payload["pause"] * rate)))
                return notes | {"audio": audio, "sample_rate": rate}
            yield notes | {"audio": audio, "sample_rate": rate}
            notes = {}

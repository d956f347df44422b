"""Piper's second half: adds the request's noise, and streams the flow and the decoder."""

import numpy as np
from pydantic import Field

from omni_serve.audio.level import level
from omni_serve.engines import Job, Output, Setup
from omni_serve.models.piper.engine import PiperEngine, Speech, open_half
from omni_serve.models.piper.voice import VoiceFiles
from omni_serve.payload import Payload, per_request
from omni_serve.types.schema import Count, Section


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


class Vocoder(PiperEngine[VocoderModel]):
    class Args(Section):
        first_chunk_frames: Count = 16
        """A frame is about 12 ms. Each chunk is twice the last, up to `chunk_frames`."""
        chunk_frames: Count = 64
        gain: float = Field(default=2.0, gt=0)

    inputs = ("means", "log_scales", "durations", "sentence", "pause", "words", "warnings")
    outputs = {
        "audio": per_request(),
        "sample_rate": per_request(),
        "words": per_request("sometimes"),
        "warnings": per_request("sometimes"),
    }
    model_from_source = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._args = self.Args.model_validate(setup.stage.engine_args)

    def load(self, files: VoiceFiles, threads: int) -> VocoderModel:
        return VocoderModel(files, threads)

    def open(self, job: Job) -> None:
        """A mark is the count of chunks at the start of the sentence that comes next or goes on,
        and how many of that sentence's chunks are sent."""
        super().open(job)
        speech = self.speeches[job.request.id]
        speech.count, speech.skip = job.sent[-1] if job.sent else (0, 0)

    def work(self, speech: Speech[VocoderModel]) -> int:
        if speech.progress is None:  # a sentence's first chunk includes the lookahead
            return self._args.chunk_frames + 1 if speech.sentence else 0
        return min(speech.progress[0].frames_left, self._args.chunk_frames)

    def advance(self, speech: Speech[VocoderModel], model: VocoderModel) -> Payload | None:
        sentence, request = speech.sentence, speech.job.request
        assert sentence is not None
        made: Payload = {"sample_rate": model.sample_rate}
        if speech.progress is None:
            random = np.random.default_rng([request.seed, sentence["sentence"], 1])
            speech.progress = Decoding(model, sentence, random), speech.count
            made |= {"words": sentence["words"], "warnings": sentence["warnings"]}
        decoding, began = speech.progress
        growing = self._args.first_chunk_frames << min(speech.count, 16)
        frames = min(growing, self._args.chunk_frames) if request.live else self._args.chunk_frames
        made["audio"] = level(decoding.next(frames, self.threads_each), self._args.gain)
        speech.count += 1
        made["mark"] = began, speech.count - began
        if decoding.done:
            silence = round(sentence["pause"] * model.sample_rate)
            made |= {"audio": np.pad(made["audio"], (0, silence)), "mark": (speech.count, 0)}
            speech.sentence = speech.progress = None
        if speech.skip:
            speech.skip -= 1
            return None
        return made

    def gather(self, output: Output, made: dict[str, Payload]) -> None:
        output.fields = {name: [p.get(name) for p in made.values()] for name in self.outputs}
        output.marks = {id: payload["mark"] for id, payload in made.items()}
        output.resting = {id for id in made if self.speeches[id].sentence is None}

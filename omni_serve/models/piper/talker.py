"""Piper's first half: a sentence in, each phoneme's mean, scale and duration out."""

from collections.abc import Generator
from dataclasses import replace

import numpy as np

from omni_serve.config.schema import Stage
from omni_serve.engines import Task
from omni_serve.models.piper.engine import PiperHalf, open_half
from omni_serve.models.piper.phonemes import Phonemizer
from omni_serve.models.piper.voice import VoiceFiles, check
from omni_serve.payload import Payload, per_request, per_token
from omni_serve.text.espeak import Sounds


class TalkerModel:
    def __init__(self, files: VoiceFiles, threads: int = 1) -> None:
        self._sessions, facts = open_half("talker", files, threads)
        self.phonemizer = Phonemizer(files.settings)
        config = self.phonemizer.config
        self.frame_seconds = facts["samples_per_frame"] / config.sample_rate
        self._channels = facts["channels"]
        scales = [config.noise_scale, config.length_scale, config.noise_w_scale]
        self._fixed = {"scales": np.array(scales, np.float32), **files.speaker}

    def run(self, ids: list[int], random: np.random.Generator, threads: int = 1) -> Payload:
        if not ids:
            nothing = np.zeros((0, self._channels), np.float32)
            return {"means": nothing, "log_scales": nothing, "durations": np.zeros(0, np.int32)}
        inputs = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "noise": random.standard_normal((1, 2, len(ids)), np.float32),
        }
        means, log_scales, durations = self._sessions.using(threads).run(None, inputs | self._fixed)
        durations = durations.ravel().astype(np.int32)
        return {"means": means[0], "log_scales": log_scales[0], "durations": durations}


class Talker(PiperHalf):
    Model = TalkerModel
    inputs = ("text",)
    outputs = {
        "means": per_token(),
        "log_scales": per_token(),
        "durations": per_token(),
        "sentence": per_request(),
        "pause": per_request(),
        "words": per_request(),
        "warnings": per_request(),
        "voice": per_request("sometimes"),
    }

    def load(self) -> None:
        super().load()
        # Each voice has a vocoder of its own, so the next stage has to change with this one.
        follows = all(
            s.engine == "piper.vocoder" and not s.input.processor for s in self.setup.followers
        )
        self.abilities = replace(self.abilities, takes_phonemes=True, changes_voice=follows)

    @classmethod
    def check_voice(cls, stage: Stage, voice: str) -> None:
        check(stage.model or cls.default_model, voice)

    def cost(self, payload: Payload, task: Task) -> int:
        return len(payload["text"])

    def process(self, payload: Payload, task: Task) -> Generator[Payload, None, Payload]:
        model: TalkerModel = task.voice
        words, voice = payload.get("words", []), {"voice": payload.get("voice")}
        sounds = model.phonemizer.sounds(payload["text"], words, payload.get("phonemes"))
        random = np.random.default_rng([task.request.seed, task.index, 0])
        *parts, last = model.phonemizer.parts(sounds)
        for part in parts:
            yield self._chunk(part, task, random, 0.0) | voice
        return self._chunk(last, task, random, payload.get("pause", 0.0)) | voice

    def _chunk(
        self, sounds: Sounds, task: Task, random: np.random.Generator, pause: float
    ) -> Payload:
        model: TalkerModel = task.voice
        made = model.run(sounds.ids, random, task.threads)
        times = [0.0, *(np.cumsum(made["durations"]) * model.frame_seconds).tolist()]
        made |= {"sentence": task.index, "pause": pause, "seconds": times[-1] + pause}
        return made | {"words": sounds.timed(times), "warnings": sounds.warnings}

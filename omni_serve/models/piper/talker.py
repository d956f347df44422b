"""Piper's first half: a sentence in, each phoneme's mean, scale and duration out."""

import numpy as np

from omni_serve.engines import Job, Output
from omni_serve.models.piper.engine import PiperEngine, Speech, open_half
from omni_serve.models.piper.phonemes import Phonemizer
from omni_serve.models.piper.voice import VoiceFiles
from omni_serve.payload import Payload, per_request, per_token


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


class Talker(PiperEngine[TalkerModel]):
    inputs = ("text",)
    outputs = {
        "means": per_token(),
        "log_scales": per_token(),
        "durations": per_token(),
        "sentence": per_request(),
        "pause": per_request(),
        "words": per_request(),
        "warnings": per_request(),
    }

    def load(self, files: VoiceFiles, threads: int) -> TalkerModel:
        return TalkerModel(files, threads)

    def open(self, job: Job) -> None:
        super().open(job)
        self.speeches[job.request.id].skip = len(job.sent)

    def add(self, id: str, payload: Payload) -> None:
        speech = self.speeches[id]
        if speech.count < speech.skip:
            speech.count += 1
        else:
            speech.sentence = payload

    def work(self, speech: Speech[TalkerModel]) -> int:
        return len(speech.sentence["text"]) if speech.sentence else 0

    def advance(self, speech: Speech[TalkerModel], model: TalkerModel) -> Payload:
        assert speech.sentence is not None
        sentence, number = speech.sentence, speech.count
        speech.sentence, speech.count = None, number + 1
        sounds = model.phonemizer.sounds(sentence["text"], sentence.get("words", []))
        random = np.random.default_rng([speech.job.request.seed, number, 0])
        made = model.run(sounds.ids, random, self.threads_each)
        times = [0.0, *(np.cumsum(made["durations"]) * model.frame_seconds).tolist()]
        pause = sentence.get("pause", 0.0)
        return made | {
            "sentence": number,
            "pause": pause,
            "words": [[word, times[a], times[b]] for word, a, b in sounds.words],
            "warnings": sounds.warnings,
            "seconds": times[-1] + pause,
        }

    def gather(self, output: Output, made: dict[str, Payload]) -> None:
        for name, field in self.outputs.items():
            values = [payload[name] for payload in made.values()]
            output.fields[name] = np.concatenate(values) if field.owner == "token" else values
        output.rows = [len(payload["durations"]) for payload in made.values()]
        output.seconds = {id: payload["seconds"] for id, payload in made.items()}

"""Piper's first half. It turns a sentence into each phoneme's mean, scale and duration."""

from collections.abc import Callable, Generator
from dataclasses import replace
from pathlib import Path

import numpy as np

from omni_serve.config.schema import Stage
from omni_serve.engines import Task
from omni_serve.loading import disk_cache
from omni_serve.loading.onnx.session import SessionPair, optimize
from omni_serve.models.piper import voice as voices
from omni_serve.models.piper.engine import PiperEngine
from omni_serve.models.piper.phonemes import PiperPhonemizer
from omni_serve.payload import Payload, per_request, per_token
from omni_serve.text.espeak import Sounds

_WITHOUT_MARKS = str.maketrans("", "", "^_$")
"""Piper's symbols for a sentence's start, the pad after each phoneme, and the end."""
_NOISE_STREAM = 0
"""It ends the seed of a sentence's noise, so that the vocoder's noise is independent of it."""


class PiperTalkerModel:
    """One voice's phonemizer, text encoder and duration predictor."""

    def __init__(self, files: voices.VoiceFiles, threads: int = 1) -> None:
        import onnxruntime

        def build() -> bytes:
            # This imports onnx, which is slow, and is not needed when the graph is cached.
            from omni_serve.models.piper.graph import VoiceGraph

            return optimize(VoiceGraph(files.graph).talker().SerializeToString())

        key = disk_cache.key(
            f"talker {onnxruntime.__version__}", [files.graph], Path(__file__).parent
        )
        self.sessions = SessionPair(disk_cache.get_or_build(key, build), threads)
        stored = self.sessions.using(1).get_modelmeta().custom_metadata_map
        metadata = {name: int(value) for name, value in stored.items()}
        self.phonemizer = PiperPhonemizer(files.config)
        config = self.phonemizer.config
        self.frame_seconds = metadata["samples_per_frame"] / config.sample_rate
        self._channels = metadata["channels"]
        scales = [config.noise_scale, config.length_scale, config.noise_w_scale]
        self._voice_inputs = {"scales": np.array(scales, np.float32), **files.speaker_input}

    def run(self, ids: list[int], random: np.random.Generator, threads: int = 1) -> Payload:
        """Return the `means`, `log_scales` and `durations` of the phonemes `ids`."""
        if not ids:
            no_rows = np.zeros((0, self._channels), np.float32)
            return {"means": no_rows, "log_scales": no_rows, "durations": np.zeros(0, np.int32)}
        inputs = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "noise": random.standard_normal((1, 2, len(ids)), np.float32),
            **self._voice_inputs,
        }
        means, log_scales, durations = self.sessions.using(threads).run(None, inputs)
        durations = durations.ravel().astype(np.int32)
        return {"means": means[0], "log_scales": log_scales[0], "durations": durations}


class PiperTalker(PiperEngine[PiperTalkerModel]):
    """Makes one chunk of each sentence, or several of a very long one."""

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

    @classmethod
    def check_voice(cls, stage: Stage, voice: str) -> None:
        voices.check(cls.model_of(stage), voice)

    @classmethod
    def phonemizer(cls, stage: Stage, voice: str | None) -> Callable[[Payload], str]:
        files = voices.find(cls.model_of(stage), voice or voices.DEFAULT)
        phonemizer = PiperPhonemizer(files.config)
        symbols = {ids[0]: symbol for symbol, ids in phonemizer.config.phoneme_id_map.items()}

        def phonemes(payload: Payload) -> str:
            words = payload.get("words", [])
            ids = phonemizer.sounds(payload["text"], words, payload.get("phonemes")).ids
            return "".join(symbols.get(id, "") for id in ids).translate(_WITHOUT_MARKS)

        return phonemes

    def load(self) -> None:
        super().load()
        # Each voice has a vocoder of its own, so the next stage has to change voice with this one.
        vocoder_follows = all(
            stage.engine == "piper.vocoder" and not stage.input.processor
            for stage in self.setup.followers
        )
        self.abilities = replace(self.abilities, takes_phonemes=True, changes_voice=vocoder_follows)

    def load_model(self, files: voices.VoiceFiles, threads: int) -> PiperTalkerModel:
        return PiperTalkerModel(files, threads)

    def cost(self, payload: Payload, task: Task) -> int:
        return len(payload["text"])

    def process(self, payload: Payload, task: Task) -> Generator[Payload, None, Payload]:
        model: PiperTalkerModel = task.voice
        if task.request.live:  # Only first audio gains from it, and a server's warm-up pays for it.
            model.sessions.open_for_several_cores()
        words = payload.get("words", [])
        sounds = model.phonemizer.sounds(payload["text"], words, payload.get("phonemes"))
        random = np.random.default_rng([task.request.seed, task.index, _NOISE_STREAM])

        def make_chunk(part: Sounds, pause: float) -> Payload:
            prior = model.run(part.ids, random, task.threads)
            end_times = np.cumsum(prior["durations"]) * model.frame_seconds
            times = [0.0, *end_times.tolist()]
            return {
                **prior,
                "sentence": task.index,
                "pause": pause,
                "seconds": times[-1] + pause,
                "words": part.word_times(times),
                "warnings": part.warnings,
                "voice": payload.get("voice"),
            }

        *parts, last_part = model.phonemizer.split(sounds)
        for part in parts:
            yield make_chunk(part, pause=0.0)
        return make_chunk(last_part, pause=payload.get("pause", 0.0))

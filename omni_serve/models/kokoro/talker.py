"""Kokoro's first half: a sentence in, its features, pitch and word timings out."""

import json
from collections.abc import Generator

import numpy as np

from omni_serve.config.schema import Section, Stage
from omni_serve.engines import Abilities, Task
from omni_serve.loading import hub
from omni_serve.loading.onnx.session import open_session
from omni_serve.models.kokoro import voices
from omni_serve.models.kokoro.engine import FRAME, SAMPLE_RATE, KokoroHalf
from omni_serve.models.kokoro.phonemes import Phonemizer
from omni_serve.payload import Payload, per_request
from omni_serve.text.espeak import Sounds
from omni_serve.types.request import Request

_SILENCE = -6.0
"""The predicted energy below which nothing is heard."""
_MARGINS = (2, 5)
"""The frames kept before and after the speech. The model itself leaves most of a second."""
_LEAD = 3
"""A sound begins this many frames before the durations say."""
_KINDS = frozenset({"embedding"})


def _asked_dialect(request: Request) -> str | None:
    language = request.voice_value and request.voice_value.language
    return voices.LANGUAGES[language.lower()] if language else None


class Talker(KokoroHalf):
    class Args(Section):
        voices: str | None = None
        """A folder of `.bin` files. None: the model's own `voices` folder."""

    inputs = ("text",)
    outputs = {"frames": per_request(), "pause": per_request()}
    outputs |= {"words": per_request(), "warnings": per_request()}

    @classmethod
    def check_voice(cls, stage: Stage, voice: str) -> None:
        model = stage.model or cls.default_model
        voices.Voices(model, stage.engine_args.get("voices")).check(voice)
        voices.dialect(voice)

    def load(self) -> None:
        from omni_serve.models.kokoro.decoder import Decoder

        self._voices = voices.Voices(self.model, self.args.voices, self.setup.name)
        self.load_voice(self.default_voice)  # a wrong one is refused before the model is fetched
        tokenizer = hub.fetch(self.model, "tokenizer.json")
        with hub.reading(tokenizer):
            self._phonemizer = Phonemizer(json.loads(tokenizer.read_bytes())["model"]["vocab"])
        self._phonemizer.sounds("", [], voices.dialect(self.default_voice))  # loads espeak's data
        graph = self.open_graph()
        self._encoder = open_session(graph.encoder(), self.setup.threads)
        self._decoder = Decoder(graph, self.is_exact("decoder"))
        names = tuple(dict.fromkeys([self.default_voice, *self._voices.names]))
        self.abilities = Abilities(
            voices=names,
            open_voices=True,
            voice_kinds=_KINDS,
            pronounces=tuple(voices.LANGUAGES),
            blends=True,
            takes_phonemes=True,
            changes_voice=True,
        )

    def load_voice(self, name: str) -> tuple[str, np.ndarray]:
        return voices.dialect(name), self._voices.styles(name)

    def voice_language(self, name: str) -> str:
        return self.language_of_voice(self.setup.stage, name)

    def language(self, request: Request) -> str | None:
        asked = _asked_dialect(request)
        return asked.partition("-")[0] if asked else super().language(request)

    def process(self, payload: Payload, task: Task) -> Generator[Payload, None, Payload]:
        dialect, styles = task.voice
        if (value := task.request.voice_value) and "voice" not in payload:
            dialect = _asked_dialect(task.request) or dialect
            styles = voices.from_bytes(value.embedding) if value.embedding else styles
        text, words = payload["text"], payload.get("words", [])
        *parts, last = self._phonemizer.sounds(text, words, dialect, payload.get("phonemes"))
        for part in parts:
            yield self._chunk(part, styles, 0.0, task.threads)
        return self._chunk(last, styles, payload.get("pause", 0.0), task.threads)

    def _chunk(self, sounds: Sounds, styles: np.ndarray, pause: float, threads: int) -> Payload:
        frames, times = self._run(sounds, styles, threads)
        seconds = (frames["end"] - frames["start"]) * FRAME / SAMPLE_RATE + pause
        notes = {"words": sounds.timed(times), "warnings": sounds.warnings}
        return {"frames": frames, "pause": pause, "seconds": seconds, **notes}

    def _run(self, sounds: Sounds, styles: np.ndarray, threads: int) -> tuple[Payload, list[float]]:
        """What the vocoder needs, and when each phoneme begins and the last one ends."""
        if not sounds.ids:
            return {"start": 0, "end": 0, "energy": []}, [0.0]
        style = styles[None, len(sounds.ids) - 1]
        ids = np.array([[0, *sounds.ids, 0]], np.int64)
        inputs = {"input_ids": ids, "style": style, "speed": np.ones(1, np.float32)}
        encoded, phonemes, source, durations, energy = self._encoder.run(None, inputs)
        features = self._decoder(encoded[0].T, phonemes[0].T, style[0], threads)
        energy = energy.reshape(-1, 2).mean(axis=1)
        heard = np.flatnonzero(energy >= min(_SILENCE, energy.max()))
        first, last = int(heard[0]), int(heard[-1]) + 1
        start, end = max(0, first - _MARGINS[0]), min(len(energy), last + _MARGINS[1])
        edges = np.clip(np.cumsum(durations[:-1]) - _LEAD, first, last) - start
        frames = {
            "features": features.reshape(len(energy), 2, -1),
            "source": source.reshape(len(energy), FRAME),
            "energy": energy,
            "style": style,
            "start": start,
            "end": end,
        }
        return frames, (edges * FRAME / SAMPLE_RATE).tolist()

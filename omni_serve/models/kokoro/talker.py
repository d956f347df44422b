"""Kokoro's first half: a sentence in, its features, pitch and word timings out."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from omni_serve.backends import hub
from omni_serve.backends.espeak import Sounds
from omni_serve.engines import Abilities, Job, Output, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.models.kokoro import voices
from omni_serve.models.kokoro.engine import FRAME, SAMPLE_RATE, KokoroEngine, Speech
from omni_serve.models.kokoro.phonemes import Phonemizer
from omni_serve.payload import Payload, per_request
from omni_serve.types.request import Request
from omni_serve.types.schema import Section

_SILENCE = -6.0
"""The predicted energy below which nothing is heard."""
_MARGINS = (2, 5)
"""The frames kept before and after the speech. The model itself leaves most of a second."""
_LEAD = 3
"""A sound begins this many frames before the durations say."""


@dataclass
class _Speaker:
    dialect: str
    styles: np.ndarray
    skip: int
    """How many of the next chunks an earlier attempt has sent."""


class Talker(KokoroEngine):
    class Args(Section):
        voices: str | None = None
        """A folder of `.bin` files. None: the model's own `voices` folder."""

    inputs = ("text",)
    outputs = {"frames": per_request(), "pause": per_request()}
    outputs |= {"words": per_request(), "warnings": per_request()}

    def __init__(self, setup: Setup) -> None:
        from omni_serve.models.kokoro.graph import talker_graph

        super().__init__(setup)
        folder = self.Args.model_validate(setup.stage.engine_args).voices
        self._voices = voices.Voices(self.model, folder)
        self._default = setup.voice or voices.DEFAULT
        self._voices.styles(self._default)
        tokenizer = hub.fetch(self.model, "tokenizer.json")
        with hub.reading(tokenizer):
            self._phonemizer = Phonemizer(json.loads(tokenizer.read_bytes())["model"]["vocab"])
        self._phonemizer.sounds("ready", [], voices.dialect(self._default))  # loads espeak's data
        self._session = self.load(talker_graph)
        names = tuple(dict.fromkeys([self._default, *self._voices.names]))
        self.abilities = Abilities(voices=names, open_voices=True)

    def language(self, request: Request) -> str:
        with _blaming_the_voice():
            return voices.dialect(request.voice or self._default).partition("-")[0]

    def open(self, job: Job) -> None:
        voice = job.request.voice or self._default
        with _blaming_the_voice():
            speaker = _Speaker(voices.dialect(voice), self._voices.styles(voice), len(job.sent))
        self.speeches[job.request.id] = Speech(job, state=speaker)

    def add(self, id: str, payload: Payload) -> None:
        speech = self.speeches[id]
        speaker: _Speaker = speech.state
        parts = self._phonemizer.sounds(payload["text"], payload.get("words", []), speaker.dialect)
        for part in parts:
            if speaker.skip:
                speaker.skip -= 1
            else:
                speech.waiting.append((part, payload.get("pause", 0.0) * (part is parts[-1])))

    def advance(self, id: str, speech: Speech, output: Output) -> Payload:
        sounds, pause = speech.waiting.popleft()
        frames, times = self._run(sounds, speech.state.styles)
        output.seconds[id] = (frames["end"] - frames["start"]) * FRAME / SAMPLE_RATE + pause
        words = [[word, times[a], times[b]] for word, a, b in sounds.words]
        return {"frames": frames, "pause": pause, "words": words, "warnings": sounds.warnings}

    def _run(self, sounds: Sounds, styles: np.ndarray) -> tuple[Payload, list[float]]:
        """What the vocoder needs, and when each phoneme begins and the last one ends."""
        if not sounds.ids:
            return {"start": 0, "end": 0}, [0.0]
        style = styles[None, len(sounds.ids) - 1]
        ids = np.array([[0, *sounds.ids, 0]], np.int64)
        inputs = {"input_ids": ids, "style": style, "speed": np.ones(1, np.float32)}
        features, source, durations, energy = self._session.run(None, inputs)
        energy = energy.reshape(-1, 2).mean(axis=1)
        heard = np.flatnonzero(energy >= min(_SILENCE, energy.max()))
        first, last = int(heard[0]), int(heard[-1]) + 1
        start, end = max(0, first - _MARGINS[0]), min(len(energy), last + _MARGINS[1])
        edges = np.clip(np.cumsum(durations[:-1]) - _LEAD, first, last) - start
        frames = {
            "features": features.reshape(-1, len(energy), 2),
            "source": source.reshape(len(energy), FRAME),
            "energy": energy,
            "style": style,
            "start": start,
            "end": end,
        }
        return frames, (edges * FRAME / SAMPLE_RATE).tolist()


@contextmanager
def _blaming_the_voice() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise InvalidRequest(str(error), "voice") from error

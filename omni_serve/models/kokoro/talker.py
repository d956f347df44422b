"""Kokoro's first half. It turns a sentence into the generator's inputs, and times its words."""

import json
from collections.abc import Callable, Generator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import Field

from omni_serve.config.schema import Section, Stage
from omni_serve.engines import Abilities, Task
from omni_serve.loading import hub
from omni_serve.loading.onnx.session import open_session
from omni_serve.models.kokoro import voices
from omni_serve.models.kokoro.engine import FRAME_SAMPLES, GRAPH_FILE, SAMPLE_RATE, KokoroEngine
from omni_serve.models.kokoro.phonemes import KokoroPhonemizer
from omni_serve.payload import Payload, per_request
from omni_serve.text.dialects import locale_of_dialect
from omni_serve.text.espeak import Sounds
from omni_serve.types.request import Request

_TOKENIZER_FILE = "tokenizer.json"
_SILENT_ENERGY = -6.0
"""Nothing is heard in a frame whose predicted energy is below this."""
# The model leaves most of a second of silence around a sentence. So many frames of it are kept.
_LEADING_FRAMES = 2
_TRAILING_FRAMES = 5
_ONSET_FRAMES = 3
"""A sound begins this many frames before the durations say that it does."""


class KokoroVoice(NamedTuple):
    dialect: str
    """espeak's name for the language."""
    styles: np.ndarray
    """A style vector for each length of sentence."""


class KokoroTalkerArgs(Section):
    voices: str | None = Field(
        default=None,
        description="A folder of `.bin` files, in place of the model's own `voices` folder. A "
        "voice whose name has no language prefix speaks American English.",
    )


class KokoroTalker(KokoroEngine):
    """Its field `frames` is a dict. `features`, `source` and `energy` have a row for each frame of
    the sentence, `style` is the style vector, and the frames from `start` to `end` are to be heard.
    """

    Args = KokoroTalkerArgs
    args: KokoroTalkerArgs
    inputs = ("text",)
    outputs = {
        "frames": per_request(),
        "pause": per_request(),
        "words": per_request(),
        "warnings": per_request(),
    }
    model_files = (GRAPH_FILE, _TOKENIZER_FILE)

    @classmethod
    def check_voice(cls, stage: Stage, voice: str) -> None:
        voices.KokoroVoices(cls.model_of(stage), stage.engine_args.get("voices")).check(voice)
        voices.dialect(voice)

    @classmethod
    def voice_files(cls, stage: Stage, voice: str | None) -> list[Path]:
        folder = stage.engine_args.get("voices")
        style_files = voices.local_files(cls.model_of(stage), folder, voice or voices.DEFAULT)
        return super().voice_files(stage, voice) + style_files

    @classmethod
    def phonemizer(cls, stage: Stage, voice: str | None) -> Callable[[Payload], str]:
        cls.check_voice(stage, voice or voices.DEFAULT)
        dialect = voices.dialect(voice or voices.DEFAULT)
        vocabulary = _read_vocabulary(cls.model_of(stage))
        phonemizer = KokoroPhonemizer(vocabulary)
        symbols = {id: symbol for symbol, id in vocabulary.items()}

        def phonemes(payload: Payload) -> str:
            words = payload.get("words", [])
            parts = phonemizer.sounds(payload["text"], words, dialect, payload.get("phonemes"))
            return "".join(symbols[id] for part in parts for id in part.ids)

        return phonemes

    def load(self) -> None:
        from omni_serve.models.kokoro.decoder import KokoroDecoder

        self._voices = voices.KokoroVoices(self.model, self.args.voices, self.setup.name)
        # A wrong default voice is refused before the model is downloaded.
        default_voice = self.load_voice(self.default_voice)
        self._phonemizer = KokoroPhonemizer(_read_vocabulary(self.model))
        # espeak loads a language's data on first use, which no request should wait for.
        self._phonemizer.sounds("", [], default_voice.dialect)

        graph = self.open_graph()
        self._encoder = open_session(graph.encoder(), self.setup.threads)
        self._decoder = KokoroDecoder(graph, self.runs_in_float32("decoder"))
        self.abilities = Abilities(
            voices=tuple(dict.fromkeys([self.default_voice, *self._voices.names])),
            open_voices=True,
            voice_kinds=frozenset({"embedding"}),
            pronounces=tuple(voices.LANGUAGES),
            blends=True,
            takes_phonemes=True,
            changes_voice=True,
        )

    def load_voice(self, name: str) -> KokoroVoice:
        return KokoroVoice(voices.dialect(name), self._voices.styles(name))

    def voice_language(self, name: str) -> str:
        return locale_of_dialect(voices.dialect(name))

    def language(self, request: Request) -> str | None:
        dialect = _requested_dialect(request)
        if dialect:
            return locale_of_dialect(dialect)
        return super().language(request)

    def process(self, payload: Payload, task: Task) -> Generator[Payload, None, Payload]:
        dialect, styles = task.voice
        # A request's own language and style file do not apply after a tag has changed the voice.
        requested = task.request.voice_value
        if requested and "voice" not in payload:
            dialect = _requested_dialect(task.request) or dialect
            if requested.embedding:
                styles = voices.from_bytes(requested.embedding)

        *parts, last_part = self._phonemizer.sounds(
            payload["text"], payload.get("words", []), dialect, payload.get("phonemes")
        )
        for part in parts:
            yield self._make_chunk(part, styles, 0.0, task.threads)
        return self._make_chunk(last_part, styles, payload.get("pause", 0.0), task.threads)

    def _make_chunk(
        self, sounds: Sounds, styles: np.ndarray, pause: float, threads: int
    ) -> Payload:
        frames, times = self._run_model(sounds.ids, styles, threads)
        return {
            "frames": frames,
            "pause": pause,
            "seconds": (frames["end"] - frames["start"]) * FRAME_SAMPLES / SAMPLE_RATE + pause,
            "words": sounds.word_times(times),
            "warnings": sounds.warnings,
        }

    def _run_model(
        self, ids: list[int], styles: np.ndarray, threads: int
    ) -> tuple[Payload, list[float]]:
        """Return the field `frames`, and when each phoneme begins and the last one ends."""
        if not ids:
            return {"start": 0, "end": 0, "energy": []}, [0.0]
        style = styles[None, len(ids) - 1]
        inputs = {
            "input_ids": np.array([[0, *ids, 0]], np.int64),
            "style": style,
            "speed": np.ones(1, np.float32),
        }
        encoded, phoneme_features, source, durations, energy = self._encoder.run(None, inputs)
        features = self._decoder(encoded[0].T, phoneme_features[0].T, style[0], threads)

        energy = energy.reshape(-1, 2).mean(axis=1)
        num_frames = len(energy)
        audible = np.flatnonzero(energy >= min(_SILENT_ENERGY, energy.max()))
        speech_start = int(audible[0])
        speech_end = int(audible[-1]) + 1
        start = max(0, speech_start - _LEADING_FRAMES)
        frames = {
            "features": features.reshape(num_frames, 2, -1),
            "source": source.reshape(num_frames, FRAME_SAMPLES),
            "energy": energy,
            "style": style,
            "start": start,
            "end": min(num_frames, speech_end + _TRAILING_FRAMES),
        }
        boundaries = np.cumsum(durations[:-1]) - _ONSET_FRAMES
        boundaries = np.clip(boundaries, speech_start, speech_end) - start
        return frames, (boundaries * FRAME_SAMPLES / SAMPLE_RATE).tolist()


def _read_vocabulary(model: str) -> dict[str, int]:
    tokenizer = hub.fetch(model, _TOKENIZER_FILE)
    with hub.reading(tokenizer):
        return json.loads(tokenizer.read_bytes())["model"]["vocab"]


def _requested_dialect(request: Request) -> str | None:
    """The dialect in which the request asks its voice to speak, if it names a language."""
    if request.voice_value and request.voice_value.language:
        return voices.LANGUAGES[request.voice_value.language.lower()]
    return None

"""Checks speech against its text: ASR hears the words, and the samples show the silences."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from omni_serve.audio import encode
from omni_serve.audio.decode import decode_audio
from omni_serve.audio.stretch import Stretcher
from omni_serve.client.stream import Stream, start_when_admitted
from omni_serve.config.schema import Pipeline
from omni_serve.errors import InvalidRequest
from omni_serve.text.comparison import compare, names_in
from omni_serve.text.frontend import TextFrontend
from omni_serve.text.parser import voices_outside_blocks
from omni_serve.text.spans import ParsedText
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.types.results import Result, Transcript
from omni_serve.types.verdict import Fault, Verdict
from omni_serve.voices.registry import VoiceRegistry

MAX_SILENCE_SECONDS = 2.0
"""The longest silence, beyond any pause that a tag asks for there."""
MAX_WORDLESS_SECONDS = 1.5
"""The longest sound in which no word is heard, such as babble after the last sentence."""
_SECOND_HEARING_SPEED = 0.9
_MAX_PROMPTED_NAMES = 30
_FRAME_SECONDS = 0.02
_SILENCE_BELOW_SPEECH = 10 ** (-35 / 10)
_SILENT_POWER = 1e-7


@dataclass(frozen=True)
class _Reading:
    """Some speech, and what is known of what it should be."""

    audio: np.ndarray
    """Mono float32 at `SAMPLE_RATE`, and at the normal speed."""
    text: str | ParsedText
    """The text as it was written, with its tags."""
    spoken_text: str | None
    """The words that the talker was given, if they are known."""
    voice: str | None


class Verifier:
    """Does the work of `AsyncOmni.verify`. All but the ASR runs on threads, off the event loop."""

    def __init__(
        self, pipeline: Pipeline, registry: VoiceRegistry, transcription: Callable[..., Stream]
    ) -> None:
        self._pipeline = pipeline
        self._registry = registry
        self._transcription = transcription

    async def verify(
        self,
        speech: Result | bytes,
        text: str | None,
        parsed: ParsedText | None,
        language: str | None,
        speed: float,
    ) -> Verdict:
        reading = await asyncio.to_thread(self._reading, speech, text, parsed, speed)
        languages = []
        if language:
            languages = [language]
        elif isinstance(speech, Result):
            languages = self._languages(reading)
        verdict = await self._check(reading, languages)
        faults = [_timed_at_speed(fault, speed) for fault in verdict.faults]
        return Verdict(faults, verdict.heard)

    def _reading(
        self, speech: Result | bytes, text: str | None, parsed: ParsedText | None, speed: float
    ) -> _Reading:
        if not isinstance(speech, Result):
            if text is None:
                raise InvalidRequest("an audio file needs the text that it should say", "text")
            audio = decode_audio(speech, SAMPLE_RATE, self._pipeline.limits.max_media_seconds)
            return _Reading(_at_speed(audio, 1 / speed), parsed or text, None, None)
        if speech.audio is None:
            raise InvalidRequest("this result has no audio to verify", "speech")
        audio = _at_speed(speech.audio, 1 / speed)
        if text is not None:
            return _Reading(audio, parsed or text, None, speech.voice)
        return _Reading(audio, parsed or speech.text, speech.spoken_text, speech.voice)

    def _languages(self, reading: _Reading) -> list[str]:
        """The languages of the text's voices, or none if one of them is not known."""
        if isinstance(reading.text, ParsedText):
            tagged_voices = reading.text.voices
        else:
            tagged_voices = voices_outside_blocks(reading.text)
        languages = []
        for voice in (reading.voice, *tagged_voices):
            language = self._registry.language_of(voice)
            if language is None:
                return []
            languages.append(language)
        return list(dict.fromkeys(languages))

    async def _check(self, reading: _Reading, languages: list[str]) -> Verdict:
        """A difference counts only if a second hearing finds it too, since ASR has its lapses."""
        first = await self._hear(reading.audio, 1, languages)
        language = first.language or "en"
        spoken_text, pauses = await asyncio.to_thread(_words_and_pauses, reading, language)
        is_audible = await asyncio.to_thread(_audible_frames, reading.audio)
        differences = await asyncio.to_thread(compare, spoken_text, first.segments, language)
        wordless = _wordless_sounds(is_audible, first, 1)

        if differences or wordless:
            names = await asyncio.to_thread(names_in, spoken_text, language)
            prompt = ", ".join(names[:_MAX_PROMPTED_NAMES]) or None
            second = await self._hear(reading.audio, _SECOND_HEARING_SPEED, languages, prompt)
            again = await asyncio.to_thread(compare, spoken_text, second.segments, language)
            differences = [found for found in differences if any(map(found.is_near, again))]
            if not _wordless_sounds(is_audible, second, _SECOND_HEARING_SPEED):
                wordless = []

        faults = [difference.fault for difference in differences] or wordless
        if spoken_text and not is_audible.any():  # Even a single word is then surely missing.
            faults = [Fault("missing", spoken_text, "", 0.0, 0.0)]
        faults += _long_silences(is_audible, pauses, _usual_pause(self._pipeline))
        return Verdict(sorted(faults, key=lambda fault: fault.start), first.text)

    async def _hear(
        self, audio: np.ndarray, speed: float, languages: list[str], prompt: str | None = None
    ) -> Transcript:
        wav = await asyncio.to_thread(lambda: _as_wav(_at_speed(audio, speed)))
        start = partial(self._transcription, wav, prompt=prompt, seed=0, priority="batch")
        if len(languages) == 1:
            start = partial(start, language=languages[0])
        else:
            start = partial(start, languages=languages)
        result = await (await start_when_admitted(start)).result()
        return result.transcript or Transcript.join([])


def _usual_pause(pipeline: Pipeline) -> float:
    """The longest pause that the pipeline is set to put between sentences or paragraphs."""
    stages = pipeline.stages.values()
    keys = ("sentence_pause", "paragraph_pause")
    return max(float(stage.input.processor_args.get(key, 0)) for stage in stages for key in keys)


def _at_speed(audio: np.ndarray, speed: float) -> np.ndarray:
    if speed == 1:
        return audio
    return Stretcher(speed, SAMPLE_RATE).feed(audio, last=True)


def _timed_at_speed(fault: Fault, speed: float) -> Fault:
    return replace(fault, start=round(fault.start / speed, 2), end=round(fault.end / speed, 2))


def _as_wav(audio: np.ndarray) -> bytes:
    # Whisper tends to pass over a word that ends with the file.
    padded = np.pad(np.clip(audio, -1, 1), (0, SAMPLE_RATE // 4))
    return encode.wav((padded * 32767).astype("<i2").tobytes(), SAMPLE_RATE)


def _words_and_pauses(reading: _Reading, language: str) -> tuple[str, list[float]]:
    """Return the words to be said, and the length of each pause that a tag asks for."""
    pieces = list(TextFrontend(language).read(reading.text, last=True))
    pauses = [0.0]
    for piece in pieces:
        if piece.is_tagged_pause:
            pauses[-1] += piece.pause
        elif piece.words and pauses[-1]:
            pauses.append(0.0)
    spoken_text = reading.spoken_text
    if spoken_text is None:
        spoken_text = " ".join(piece.text for piece in pieces if piece.words)
    return spoken_text, pauses


def _audible_frames(audio: np.ndarray) -> np.ndarray:
    """For each frame, whether it is louder than a faint hiss would be beside this speech."""
    frame_size = round(_FRAME_SECONDS * SAMPLE_RATE)
    frames = audio[: len(audio) // frame_size * frame_size].reshape(-1, frame_size)
    if len(frames) == 0:
        return np.zeros(0, bool)
    power = frames.var(axis=1)
    return power > max(power.max() * _SILENCE_BELOW_SPEECH, _SILENT_POWER)


def _runs(is_set: np.ndarray) -> list[tuple[float, float]]:
    """Return the start and the end, in seconds, of each run of frames that are set."""
    edges = np.flatnonzero(np.diff(is_set, prepend=False, append=False)) * _FRAME_SECONDS
    return list(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True))


def _long_silences(
    is_audible: np.ndarray, asked_pauses: Sequence[float], usual_pause: float
) -> list[Fault]:
    """Each pause that was asked for excuses one silence, the longest the longest."""
    unused_pauses = sorted(asked_pauses)
    faults = []
    for start, end in sorted(_runs(~is_audible), key=lambda run: run[0] - run[1]):
        excess = end - start - max(MAX_SILENCE_SECONDS, usual_pause + 1)
        if excess <= 0:
            break
        if unused_pauses and excess <= unused_pauses[-1]:
            unused_pauses.pop()
        else:
            faults.append(Fault("silence", "", "", start, end))
    return faults


def _wordless_sounds(is_audible: np.ndarray, heard: Transcript, speed: float) -> list[Fault]:
    """Return the sounds between a transcript's segments. It was heard at `speed`."""
    is_between = np.ones(len(is_audible), bool)
    for segment in heard.segments:
        first_frame = round(segment.start * speed / _FRAME_SECONDS)
        end_frame = round(segment.end * speed / _FRAME_SECONDS)
        is_between[first_frame:end_frame] = False
    faults = []
    for start, end in _runs(is_between):
        frames = is_audible[round(start / _FRAME_SECONDS) : round(end / _FRAME_SECONDS)]
        if frames.sum() * _FRAME_SECONDS > MAX_WORDLESS_SECONDS:
            faults.append(Fault("invented", "", "", start, end))
    return faults

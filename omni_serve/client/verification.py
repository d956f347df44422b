"""Checks speech against its text: has ASR hear it, and hear again whatever is in doubt."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TypeVar

import numpy as np

from omni_serve.audio import encode
from omni_serve.audio.decode import decode_audio
from omni_serve.audio.envelope import Envelope
from omni_serve.audio.stretch import Stretcher
from omni_serve.client.evidence import (
    OverlongWord,
    confirmed_faults,
    judge_transcript,
    long_silences,
    word_edges,
)
from omni_serve.client.stream import Stream, start_when_admitted
from omni_serve.config.schema import Pipeline
from omni_serve.errors import InvalidRequest
from omni_serve.text.comparison import MIN_SURE_WORDS, compare, names_in
from omni_serve.text.frontend import TextFrontend
from omni_serve.text.parser import voices_outside_blocks
from omni_serve.text.scripts import count_words_by_script, main_script
from omni_serve.text.spans import ParsedText
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.types.results import Result, Segment, Transcript, Word
from omni_serve.types.verdict import Fault, Verdict
from omni_serve.voices.registry import VoiceRegistry

_EXCERPT_WORDS = 4
"""So many words on each side of an overlong one are heard again with it."""
_SECOND_HEARING_SPEED = 0.9
_MAX_PROMPTED_NAMES = 30

_Timed = TypeVar("_Timed", Word, Segment, Fault)


@dataclass(frozen=True)
class _SpeechAndText:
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
            languages = language.split()[-1:]  # Kokoro takes names such as British English.
        elif isinstance(speech, Result):
            languages = self._languages(reading)
        verdict = await self._check(reading, languages)
        faults = [_scaled(fault, 1 / speed) for fault in verdict.faults]
        return Verdict(faults, verdict.heard)

    def _reading(
        self, speech: Result | bytes, text: str | None, parsed: ParsedText | None, speed: float
    ) -> _SpeechAndText:
        if not isinstance(speech, Result):
            if text is None:
                raise InvalidRequest("an audio file needs the text that it should say", "text")
            audio = decode_audio(
                speech, SAMPLE_RATE, self._pipeline.limits.max_transcription_seconds
            )
            return _SpeechAndText(_at_speed(audio, 1 / speed), parsed or text, None, None)
        if speech.audio is None:
            raise InvalidRequest("this result has no audio to verify", "speech")
        audio = _at_speed(speech.audio, 1 / speed)
        if text is not None:
            return _SpeechAndText(audio, parsed or text, None, speech.voice)
        return _SpeechAndText(audio, parsed or speech.text, speech.spoken_text, speech.voice)

    def _languages(self, reading: _SpeechAndText) -> list[str]:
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

    async def _check(self, reading: _SpeechAndText, languages: list[str]) -> Verdict:
        """A fault needs two pieces of evidence, since ASR has lapses of its own."""
        audio = reading.audio
        transcript = await self._transcribe(audio, languages)
        language = transcript.language or "en"
        spoken_text, pauses = await asyncio.to_thread(_words_and_pauses, reading, language)
        await asyncio.to_thread(_check_script, spoken_text, transcript.text)
        envelope = await asyncio.to_thread(Envelope, audio, SAMPLE_RATE)
        judge = partial(judge_transcript, spoken_text, language, envelope)
        first = await asyncio.to_thread(judge, transcript)

        faults = []
        if spoken_text and not envelope.audible_seconds(0, envelope.seconds):
            faults = [Fault("missing", spoken_text, "", 0.0, 0.0)]
        elif first.differences or first.wordless:
            names = await asyncio.to_thread(names_in, spoken_text, language)
            prompt = ", ".join(names[:_MAX_PROMPTED_NAMES]) or None
            again = await self._transcribe(audio, languages, prompt, _SECOND_HEARING_SPEED)
            faults = confirmed_faults(first, await asyncio.to_thread(judge, again))
        for word in first.overlong:
            if not any(map(word.is_near, [*faults, *first.omissions])):
                faults += await self._hidden_repeats(audio, envelope, language, first.words, word)
        faults += long_silences(envelope, pauses, _usual_pause(self._pipeline))
        return Verdict(sorted(faults, key=lambda fault: fault.start), transcript.text)

    async def _hidden_repeats(
        self,
        audio: np.ndarray,
        envelope: Envelope,
        language: str,
        words: list[Word],
        overlong: OverlongWord,
    ) -> list[Fault]:
        """Whisper may write a repeated phrase once, but not if it hears the two parts apart."""
        first_word = max(0, overlong.index - _EXCERPT_WORDS)
        end_word = overlong.index + _EXCERPT_WORDS + 1
        edges = word_edges(words, envelope)
        third = (overlong.end - overlong.start) / 3
        cut = envelope.quietest_moment(overlong.start + third, overlong.end - third)
        bounds = [edges[first_word], cut, edges[min(end_word, len(words))]]
        segments = []
        for start, end in pairwise(round(bound * SAMPLE_RATE) for bound in bounds):
            part = await self._transcribe(audio[start:end], [language], timed=False)
            segments += part.segments

        heard_at_first = " ".join(word.text for word in words[first_word:end_word])
        differences = await asyncio.to_thread(compare, heard_at_first, segments, language)
        return [
            replace(difference.fault, start=overlong.start, end=overlong.end)
            for difference in differences
            if difference.fault.kind == "repeated" and difference.adds_words
        ]

    async def _transcribe(
        self,
        audio: np.ndarray,
        languages: list[str],
        prompt: str | None = None,
        speed: float = 1,
        *,
        timed: bool = True,
    ) -> Transcript:
        """The audio is heard at `speed`, and the transcript's times are still the audio's own."""
        wav = await asyncio.to_thread(lambda: _as_wav(_at_speed(audio, speed)))
        asr = self._registry.stage_abilities(self._pipeline.stages_with_output("transcript")[0])
        words = timed and "words" in asr.hearing_options
        start = partial(self._transcription, wav, prompt=prompt, words=words, priority="batch")
        if len(languages) == 1:
            start = partial(start, language=languages[0])
        else:
            start = partial(start, languages=languages)
        result = await (await start_when_admitted(start)).result()
        transcript = result.transcript or Transcript.join([])
        segments = [
            replace(_scaled(segment, speed), words=[_scaled(word, speed) for word in segment.words])
            for segment in transcript.segments
        ]
        return replace(transcript, segments=segments)


def _check_script(spoken_text: str, heard: str) -> None:
    """whisper-base writes Hindi in Arabic letters, and every word would then seem wrong."""
    scripts = count_words_by_script(spoken_text)
    heard_scripts = count_words_by_script(heard)
    heard_script = main_script(heard_scripts) or ""
    if heard_scripts.total() >= MIN_SURE_WORDS and scripts.total() and not scripts[heard_script]:
        cause = f"the listener wrote this {main_script(scripts)} text in {heard_script} letters"
        raise InvalidRequest(
            f"{cause}. A larger one, such as openai/whisper-small, may do", "model"
        )


def _usual_pause(pipeline: Pipeline) -> float:
    """The longest pause that the pipeline is set to put between sentences or paragraphs."""
    stages = pipeline.stages.values()
    keys = ("sentence_pause", "paragraph_pause")
    return max(float(stage.input.processor_args.get(key, 0)) for stage in stages for key in keys)


def _at_speed(audio: np.ndarray, speed: float) -> np.ndarray:
    if speed == 1:
        return audio
    return Stretcher(speed, SAMPLE_RATE).feed(audio, last=True)


def _scaled(timed: _Timed, factor: float) -> _Timed:
    return replace(timed, start=round(timed.start * factor, 2), end=round(timed.end * factor, 2))


def _as_wav(audio: np.ndarray) -> bytes:
    # Whisper tends to pass over a word that ends with the file.
    padded = np.pad(np.clip(audio, -1, 1), (0, SAMPLE_RATE // 4))
    return encode.wav((padded * 32767).astype("<i2").tobytes(), SAMPLE_RATE)


def _words_and_pauses(reading: _SpeechAndText, language: str) -> tuple[str, list[float]]:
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

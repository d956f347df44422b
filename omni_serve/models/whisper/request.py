"""One ASR request: a file to transcribe, or a conversation whose audio clips become text."""

import hashlib
from collections.abc import Iterator, MutableMapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np

from omni_serve.audio.decode import decode_in_time
from omni_serve.config.schema import Limits
from omni_serve.engines.base import Job
from omni_serve.errors import InvalidRequest
from omni_serve.models.whisper.languages import LANGUAGE_NAMES
from omni_serve.models.whisper.pauses import RATE
from omni_serve.models.whisper.transcriber import ModelCall, PartialTranscript, WhisperTranscriber
from omni_serve.payload import Payload
from omni_serve.types.media import Damage, FileBytes, MediaBytes, SharedFile
from omni_serve.types.prompt import CHAT_OPTIONS
from omni_serve.types.query import Message, Query, flattened

MAX_UTTERANCE_SAMPLES = 15 * RATE
"""Up to this much audio is answered in one chunk. A longer request sends an empty chunk at once,
because the scheduler ranks a request that has sent a chunk behind those that have not."""
MAX_UTTERANCE_CLIPS = 8
"""A request with more clips to transcribe counts as long, however short they are."""
_MAX_KEPT_SAMPLES = 180 * RATE
"""A request holds this much decoded audio. It decodes any more again, to hold little memory."""
_MAX_HASHED_BYTES_PER_STEP = 4 << 20


class CachedTranscript(NamedTuple):
    text: str
    language: str | None


class _ClipMark(NamedTuple):
    """Where a restarted stage resumes a long request. It travels as a plain list."""

    clip_index: int
    transcribed_samples: int
    language: str | None
    text: str
    """The text of this chunk alone."""


@dataclass
class ASRChunk:
    payload: Payload
    mark: list[int | str | None] | None = None
    """The fields of a `_ClipMark`, if the chunk advances a long request."""
    last: bool = False


@dataclass(eq=False)
class _AudioClip:
    data: MediaBytes
    current: bool
    """False in the history of a conversation, of which the caller gets no transcript."""
    num_samples: int = 0
    pieces: list[np.ndarray] = field(default_factory=list)
    """All of its samples, or none if they are too many to keep."""
    transcribed_samples: int = 0
    language: str | None = None
    text: str = ""
    cached: bool = False
    damage: list[Damage] = field(default_factory=list)

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data[:]).digest()


class ASRRequest:
    """The state of one request. `advance` runs it until it needs the model or has a chunk."""

    def __init__(
        self,
        job: Job,
        payload: Payload,
        transcriber: WhisperTranscriber,
        likely_language: str | None,
        transcript_cache: MutableMapping[bytes, CachedTranscript],
        limits: Limits,
    ) -> None:
        """With `transcript_cache`, a conversation's earlier turns are not transcribed again."""
        self.calls: list[ModelCall] = []
        """What it waits for. With none, it has work of its own, such as decoding its file."""
        self._live = job.request.live
        self._payload = payload
        self._transcriber = transcriber
        self._likely_language = likely_language
        self._transcript_cache = transcript_cache
        self._is_file = "file" in payload or "shared_file" in payload
        limit_key = "max_transcription_seconds" if self._is_file else "max_media_seconds"
        self._max_seconds: float = getattr(limits, limit_key)
        self._limit_name = limits.name(limit_key)

        self._messages = Query.of({"messages": payload.get("messages")}).messages
        self._clips: list[_AudioClip] = []
        if "shared_file" in payload:
            file = msgspec.convert(payload["shared_file"], SharedFile).open()
            self._clips.append(_AudioClip(file, current=True))
        elif "file" in payload:
            self._clips.append(_AudioClip(payload["file"], current=True))
        for message in self._messages:
            current = message is self._messages[-1]
            for part in message.content:
                if part.type == "audio":
                    self._clips.append(_AudioClip(part.data, current))

        self._is_long = bool(job.sent)
        for fields in filter(None, job.sent):
            mark = _ClipMark(*fields)
            clip = self._clips[mark.clip_index]
            clip.transcribed_samples = mark.transcribed_samples
            clip.language = mark.language
            clip.text += mark.text
        self._work = self._run()

    @property
    def urgent(self) -> bool:
        """Whether this is an utterance whose speaker is waiting for the answer."""
        return self._live and not self._is_long

    def advance(self) -> ASRChunk | None:
        """Does one step's share of the request's own work. Call it once `calls` are all done."""
        try:
            result = next(self._work)
        except InvalidRequest as error:
            param = "file" if self._is_file else "messages"
            raise InvalidRequest(str(error), param) from error
        if isinstance(result, ASRChunk):
            self.calls = []
            return result
        self.calls = result
        return None

    def close(self) -> None:
        """Closes its file now. The garbage collector may not come for hours."""
        for clip in self._clips:
            if isinstance(clip.data, FileBytes):
                clip.data.close()

    def _run(self) -> Iterator[list[ModelCall] | ASRChunk]:
        """Yields an empty list of calls where it has done enough for one step."""
        yield from self._measure_clips()
        total_seconds = sum(clip.num_samples for clip in self._clips if clip.current) / RATE
        unsent: Payload = {"segments": [], "warnings": [], "seconds": total_seconds}
        clip_start_seconds = 0.0
        language = self._likely_language
        for index, clip in enumerate(self._clips):
            language = clip.language or language
            if clip.cached:
                continue
            pieces = self._untranscribed_pieces(clip)
            offset = clip.transcribed_samples
            for result in self._transcriber.transcribe(pieces, offset, language, clip.text):
                if not isinstance(result, PartialTranscript):
                    yield result
                    continue
                language = result.language
                clip.language = language
                clip.text += result.text
                if clip.current:
                    self._add_to_payload(unsent, result, clip_start_seconds)
                if self._is_long:
                    mark = _ClipMark(index, result.end, language, result.text)
                    yield ASRChunk(unsent, list(mark))
                    unsent = {"segments": [], "warnings": [], "seconds": total_seconds}

            if clip.current:
                self._report_damage(unsent, clip, clip_start_seconds)
                clip_start_seconds += clip.num_samples / RATE
            if self._messages:
                self._transcript_cache[clip.digest] = CachedTranscript(clip.text, clip.language)
                if clip.current and not clip.text:
                    unsent["warnings"].append("the listener heard no speech in the audio")
        yield ASRChunk(unsent | self._text_prompt(), last=True)

    def _measure_clips(self) -> Iterator[list[ModelCall] | ASRChunk]:
        """Decodes every clip to its end, so that a bad one is refused before any work is spent."""
        total_samples = 0
        num_clips = 0
        hashed_bytes = 0
        for clip in self._clips:
            hashed_bytes += len(clip.data)
            if hashed_bytes > _MAX_HASHED_BYTES_PER_STEP:
                hashed_bytes = 0
                yield []
            if self._take_from_cache(clip):
                continue
            num_clips += 1
            for piece in self._decode_clip(clip, clip.damage):
                clip.num_samples += len(piece)
                total_samples += len(piece)
                if total_samples > self._max_seconds * RATE:
                    limit = f"{self._max_seconds:g} seconds ({self._limit_name})"
                    raise InvalidRequest(f"the audio adds up to more than {limit}")
                clip.pieces.append(piece)
                if total_samples > _MAX_KEPT_SAMPLES:
                    clip.pieces.clear()
                if self._is_long:
                    yield []
                elif total_samples > MAX_UTTERANCE_SAMPLES or num_clips > MAX_UTTERANCE_CLIPS:
                    self._is_long = True
                    yield ASRChunk({"segments": []})
                elif len(piece) == 0:
                    yield []

    def _take_from_cache(self, clip: _AudioClip) -> bool:
        if clip.current or clip.transcribed_samples:
            return False
        cached = self._transcript_cache.get(clip.digest)
        if cached is None:
            return False
        clip.text = cached.text
        clip.language = cached.language
        clip.cached = True
        return True

    def _decode_clip(self, clip: _AudioClip, damage: list[Damage]) -> Iterator[np.ndarray]:
        try:
            yield from decode_in_time(clip.data, RATE, self._max_seconds, self._limit_name, damage)
        except InvalidRequest as error:
            if len(self._clips) == 1:
                raise
            number = self._clips.index(clip) + 1
            raise InvalidRequest(f"audio {number} of {len(self._clips)}: {error}") from error

    def _untranscribed_pieces(self, clip: _AudioClip) -> Iterator[np.ndarray]:
        to_skip = clip.transcribed_samples
        for piece in clip.pieces or self._decode_clip(clip, damage=[]):
            yield piece[to_skip:]
            to_skip = max(0, to_skip - len(piece))

    def _add_to_payload(
        self, payload: Payload, transcript: PartialTranscript, clip_start_seconds: float
    ) -> None:
        for segment in transcript.segments:
            fields = asdict(segment)
            for timed in (fields, *fields["words"]):
                timed["start"] += clip_start_seconds
                timed["end"] += clip_start_seconds
            payload["segments"].append(fields)
        payload["warnings"] += transcript.warnings
        payload["transcribed_seconds"] = clip_start_seconds + transcript.end / RATE
        language = self._transcriber.language or transcript.first_language
        if language:
            payload.setdefault("language", language)
            payload.setdefault("language_name", LANGUAGE_NAMES.get(language, language))

    def _report_damage(self, payload: Payload, clip: _AudioClip, clip_start_seconds: float) -> None:
        for place in clip.damage:
            end = place.end and clip_start_seconds + place.end
            shifted = Damage(clip_start_seconds + place.start, end)
            payload.setdefault("damage", []).append(asdict(shifted))
            payload["warnings"].append(str(shifted))

    def _text_prompt(self) -> Payload:
        """Returns the conversation with text for its audio, and the options for the next stage."""
        if not self._messages:
            return {}
        texts = (clip.text.strip() for clip in self._clips)
        messages = [_with_text_for_audio(message, texts) for message in self._messages]
        options = {key: value for key, value in self._payload.items() if key in CHAT_OPTIONS}
        return {"messages": messages, **options}


def _with_text_for_audio(message: Message, texts: Iterator[str]) -> dict[str, Any]:
    """Returns the message as the user wrote it, but with the next of `texts` for each clip."""
    if not any(part.type == "audio" for part in message.content):
        return message.written
    parts = []
    for part in message.written["content"]:
        if part["type"] == "audio":
            part = {"type": "text", "text": next(texts)}
        if part.get("text") != "":
            parts.append(part)
    return {**message.written, "content": flattened(parts)}

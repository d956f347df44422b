"""One request at the listener: a file to transcribe, or a prompt whose audio becomes text."""

import hashlib
from collections.abc import Generator, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from omni_serve.audio.decode import decode_pieces
from omni_serve.engines.base import Job
from omni_serve.errors import InvalidRequest
from omni_serve.models.whisper.heard import Heard
from omni_serve.models.whisper.pauses import RATE
from omni_serve.models.whisper.recording import transcribe
from omni_serve.models.whisper.transcriber import Need, Transcriber
from omni_serve.payload import Payload
from omni_serve.types.prompt import OPTIONS
from omni_serve.types.query import Message, Query, flattened

UTTERANCE = 15 * RATE
"""Up to this much audio is answered in one chunk. More is announced by a chunk at once, and the
scheduler ranks a request that has sent one behind those that have not."""
FEW_CLIPS = 8
"""More clips to hear than this are no utterance either, however short."""
REMEMBERED = 256
_HASHED_BYTES = 4 << 20
"""In one step."""
Remembered = dict[bytes, tuple[str, str | None]]
"""The text and the language of clips, by their digest."""


@dataclass
class Chunk:
    payload: Payload
    mark: Any = None
    """The clip's number, the sample that is reached, the language, and the chunk's text."""
    last: bool = False


@dataclass(eq=False)
class _Clip:
    data: bytes
    current: bool
    """False in the history of a conversation, of which the caller gets no transcript."""
    length: int = 0
    samples: list[np.ndarray] = field(default_factory=list)
    """Of an utterance. A longer clip is decoded again as it is heard, to hold little memory."""
    done: int = 0
    language: str | None = None
    text: str = ""
    known: bool = False

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()


class Listening:
    def __init__(
        self,
        job: Job,
        payload: Payload,
        transcriber: Transcriber,
        likely: str | None,
        remembered: Remembered,
        max_seconds: float,
    ) -> None:
        """`remembered` spares a conversation the hearing of its earlier turns with each new one."""
        self._payload, self._transcriber = payload, transcriber
        self._likely = likely
        self._remembered, self._max_seconds = remembered, max_seconds
        self._messages = Query.of({"messages": payload.get("messages")}).messages
        self._clips = [_Clip(payload["file"], True)] if "file" in payload else []
        for message in self._messages:
            current = message is self._messages[-1]
            self._clips += [_Clip(p.data, current) for p in message.content if p.type == "audio"]
        self.long = bool(job.sent)
        for number, done, language, text in filter(None, job.sent):
            clip = self._clips[number]
            clip.done, clip.language, clip.text = done, language, clip.text + text

    def run(self) -> Generator[list[Need] | Chunk | None, Any, None]:
        """Yields None where it has done enough for one step."""
        yield from self._measure()
        seconds = sum(clip.length for clip in self._clips if clip.current) / RATE
        held: Payload = {"segments": [], "warnings": [], "seconds": seconds}
        before, language = 0.0, self._likely
        for number, clip in enumerate(self._clips):
            language = clip.language or language
            if clip.known:
                continue
            work = transcribe(self._transcriber, self._pieces(clip), clip.done, language, clip.text)
            answer = None
            while (need := _resume(work, answer)) is not None:
                if not isinstance(need, Heard):
                    answer = yield need
                    continue
                answer, text = None, need.text
                clip.text += text
                clip.language = language = need.language
                if clip.current:
                    _report(held, need, before, self._transcriber)
                if self.long:
                    yield Chunk(held, [number, need.until, language, text])
                    held = {"segments": [], "warnings": [], "seconds": seconds}
            before += clip.length / RATE if clip.current else 0
            if self._messages:
                self._remember(clip)
                if clip.current and not clip.text:
                    held["warnings"].append("the listener heard no speech in the audio")
        yield Chunk(held | self._prompt(), last=True)

    def _measure(self) -> Iterator[Chunk | None]:
        """Read every clip to its end, so that a bad one is refused before any work is spent."""
        total = clips = hashed = 0
        for clip in self._clips:
            if (hashed := hashed + len(clip.data)) > _HASHED_BYTES:
                hashed = 0
                yield None
            if not (clip.current or clip.done) and clip.digest in self._remembered:
                (clip.text, clip.language), clip.known = self._remembered[clip.digest], True
                continue
            clips += 1
            for piece in self._decoded(clip):
                clip.length, total = clip.length + len(piece), total + len(piece)
                if total > self._max_seconds * RATE:
                    limit = f"{self._max_seconds:g} seconds (limits.max_media_seconds)"
                    raise InvalidRequest(f"the audio adds up to more than {limit}", "messages")
                if (total > UTTERANCE or clips > FEW_CLIPS) and not self.long:
                    self.long = True
                    yield Chunk({"segments": []})
                elif self.long:
                    yield None
                clip.samples = [] if self.long else [*clip.samples, piece]

    def _decoded(self, clip: _Clip) -> Iterator[np.ndarray]:
        try:
            yield from decode_pieces(clip.data, RATE, self._max_seconds)
        except InvalidRequest as error:
            which = f"audio {self._clips.index(clip) + 1} of {len(self._clips)}: "
            raise InvalidRequest(f"{which if self._clips[1:] else ''}{error}") from error

    def _pieces(self, clip: _Clip) -> Iterator[np.ndarray]:
        skip = clip.done
        for piece in clip.samples or self._decoded(clip):
            if skip < len(piece):
                yield piece[skip:]
            skip = max(0, skip - len(piece))

    def _remember(self, clip: _Clip) -> None:
        self._remembered[clip.digest] = clip.text, clip.language
        if len(self._remembered) > REMEMBERED:
            del self._remembered[next(iter(self._remembered))]

    def _prompt(self) -> Payload:
        if not self._messages:
            return {}
        texts = (clip.text.strip() for clip in self._clips)
        messages = [_written(message, texts) for message in self._messages]
        return {"messages": messages} | {k: v for k, v in self._payload.items() if k in OPTIONS}


def _resume(work: Generator[Any, Any, None], answer: Any) -> list[Need] | Heard | None:
    try:
        return work.send(answer)
    except StopIteration:
        return None


def _report(payload: Payload, heard: Heard, before: float, transcriber: Transcriber) -> None:
    for segment in heard.segments:
        payload["segments"].append(fields := asdict(segment))
        for timed in (fields, *fields["words"]):
            timed.update(start=timed["start"] + before, end=timed["end"] + before)
    payload["warnings"] += heard.warnings
    if code := transcriber.language or heard.first_language:
        payload.setdefault("language", code)
        payload.setdefault("language_name", transcriber.vocabulary.names.get(code, code))


def _written(message: Message, texts: Iterator[str]) -> dict[str, Any]:
    """With the next of `texts` for each clip."""
    if not any(part.type == "audio" for part in message.content):
        return message.written
    parts = [
        {"type": "text", "text": next(texts)} if part["type"] == "audio" else part
        for part in message.written["content"]
    ]
    return {**message.written, "content": flattened([p for p in parts if p.get("text") != ""])}

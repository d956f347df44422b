"""A session's conversation: its items, and how much of each reply was heard."""

import asyncio
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.server.realtime.events import Outbox, RealtimeError, new_id
from omni_serve.types.results import Transcript, Word

ROOT_ID = "root"
"""As a `previous_item_id`, this puts an item at the start of the conversation."""
_ASSUMED_CHARS_PER_SECOND = 15.0
"""The speaking rate that is assumed of an unfinished reply whose audio has no word times."""
_INSIDE_WORD = re.compile(r"[^\s\u0e00-\u0eff\u3000-\u9fff]{2}")
"""Two characters of one word. Thai, Lao, Chinese and Japanese have no spaces: any cut will do."""

TranscriptionTask = asyncio.Task[Transcript]


@dataclass
class PlaybackTracker:
    """Estimates how much of a spoken reply the user has heard, for when they interrupt it.

    Audio is sent faster than it plays. The estimate assumes a client that plays each delta as soon
    as it has arrived and those before it have been played.
    """

    speed: float = 1.0
    ends_at: float = 0.0
    """The `time.monotonic()` at which the client will have played all that it was sent."""
    text: str = ""
    """All of the reply's text so far. It runs ahead of the audio."""
    words: list[Word] = field(default_factory=list)
    """The times of the words within the audio, if the model gives them."""
    sent_seconds: float = 0.0
    is_complete: bool = False
    """Whether the audio that was sent says all of the text."""

    def add_audio(self, seconds: float, now: float) -> None:
        """Note that this much more audio has just been sent."""
        self.ends_at = max(self.ends_at, now) + seconds
        self.sent_seconds += seconds

    def played_seconds(self, now: float) -> float:
        """Return how much of the audio the client has played by `now`."""
        unplayed_seconds = max(0.0, self.ends_at - now)
        return max(0.0, self.sent_seconds - unplayed_seconds)

    def text_until(self, seconds: float) -> str:
        """Return the text that the first `seconds` of the audio say."""
        seconds = min(seconds, self.sent_seconds)
        # Clients count whole milliseconds, so one that played it all may report a little less.
        if self.is_complete and seconds > self.sent_seconds - 0.001:
            return self.text
        if self.words:
            half_played = [
                word.text for word in self.words if (word.start + word.end) / 2 < seconds
            ]
            return self._text_of_words(half_played)
        return self._text_in_proportion(seconds)

    def _text_of_words(self, words: list[str]) -> str:
        """Return the start of the text that holds these words, with its punctuation."""
        end = 0
        for word in words:
            start = self.text.find(word, end)
            if start < 0 or any(char.isalnum() for char in self.text[end:start]):
                # Some of the text was not read aloud, such as code or a link, so it was not heard.
                return " ".join(words)
            end = start + len(word)
        return self.text[:end]

    def _text_in_proportion(self, seconds: float) -> str:
        if seconds == 0:
            return ""
        total_seconds = self.sent_seconds
        if not self.is_complete:
            expected_seconds = len(self.text) / _ASSUMED_CHARS_PER_SECOND / self.speed
            total_seconds = max(total_seconds, expected_seconds)
        end = int(len(self.text) * seconds / total_seconds)
        while 0 < end < len(self.text) and _INSIDE_WORD.fullmatch(self.text, end - 1, end + 1):
            end -= 1
        return self.text[:end].rstrip()


@dataclass(eq=False)
class ItemPart:
    """One part of a message's content."""

    type: Literal["input_text", "input_audio", "input_image", "output_text", "output_audio"]
    text: str | None = None
    """The text, or the transcript of the audio."""
    data: bytes | None = None
    """An image or a wav file for the model. Audio is dropped once it has been transcribed."""
    transcription: TranscriptionTask | None = None
    """The task that is transcribing the audio, until it has ended."""
    transcription_error: Exception | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the part as events show it, which is without its image or audio."""
        if self.type == "input_image":
            return {"type": self.type}
        if self.type in ("input_text", "output_text"):
            return {"type": self.type, "text": self.text}
        return {"type": self.type, "transcript": self.text}


@dataclass(eq=False)
class ConversationItem:
    """A message, a function call, or a function's output."""

    id: str
    type: Literal["message", "function_call", "function_call_output"] = "message"
    role: Literal["system", "user", "assistant"] | None = None
    """Only a message has a role, and parts."""
    parts: list[ItemPart] = field(default_factory=list)
    function_fields: dict[str, str] = field(default_factory=dict)
    """A call's `call_id`, `name` and `arguments`, or an output's `call_id` and `output`."""
    status: Literal["in_progress", "completed", "incomplete"] = "completed"
    playback: PlaybackTracker | None = None
    """Only a reply that this session spoke into the conversation has one."""
    is_spoken_for: bool = False
    """Whether a spoken response has dealt with the item. This outlasts the reply's deletion."""

    @property
    def num_chars(self) -> int:
        """What the item counts towards `limits.max_text_chars`."""
        count = sum(len(part.text or "") for part in self.parts)
        count += sum(len(value) for value in self.function_fields.values())
        if self.playback:
            # A truncated reply still holds its whole text, since a later cut may restore some.
            return max(count, len(self.playback.text))
        return count

    @property
    def num_media_bytes(self) -> int:
        return sum(len(part.data or b"") for part in self.parts)

    @property
    def transcriptions(self) -> list[TranscriptionTask]:
        """The tasks that are still transcribing the item's audio."""
        return [part.transcription for part in self.parts if part.transcription]

    def truncate(self, seconds: float) -> None:
        """Cut a spoken reply's text to what its first `seconds` say. A later cut replaces this."""
        assert self.playback is not None
        self.parts[0].text = self.playback.text_until(seconds)
        self.playback.ends_at = 0.0  # The client has stopped playing it.

    def to_json(self) -> dict[str, Any]:
        common = {
            "id": self.id,
            "object": "realtime.item",
            "type": self.type,
            "status": self.status,
        }
        if self.type != "message":
            return {**common, **self.function_fields}
        return {**common, "role": self.role, "content": [part.to_json() for part in self.parts]}


class Conversation:
    """A session's items, in order and within the pipeline's limits. It tells the client of them."""

    def __init__(self, limits: Limits, outbox: Outbox) -> None:
        self.id = new_id("conv")
        self.items: list[ConversationItem] = []
        self._limits = limits
        self._outbox = outbox

    def find(
        self, item_id: str, param: str, error_code: str = "item_not_found"
    ) -> ConversationItem:
        """Return the item with this id, or raise an error that blames the event's field `param`."""
        for item in self.items:
            if item.id == item_id:
                return item
        raise RealtimeError(error_code, f"the conversation has no item {item_id!r}", param)

    def previous_item_id(self, item: ConversationItem) -> str | None:
        index = self.items.index(item)
        if index == 0:
            return None
        return self.items[index - 1].id

    def insert(
        self, item: ConversationItem, previous_item_id: str | None = None, may_drop: bool = True
    ) -> None:
        """Insert an item, by default at the end. If that raises, nothing has changed.

        With `may_drop`, the oldest items are deleted if the new one needs their room. The caller
        calls `send_added` afterwards, because the protocol has other events that come first.
        """
        if any(other.id == item.id for other in self.items):
            message = f"the conversation has an item {item.id!r} already"
            raise RealtimeError("item_create_duplicate_item_id", message, "item.id")
        if previous_item_id is None:
            index = len(self.items)
        elif previous_item_id == ROOT_ID:
            index = 0
        else:
            index = self.items.index(self.find(previous_item_id, "previous_item_id")) + 1

        to_drop = self._items_to_drop_for(item, may_drop)
        self.items.insert(index, item)
        self.delete(to_drop)

    def delete(self, items: Iterable[ConversationItem]) -> None:
        """Delete those of the items that are in the conversation, and stop transcribing them."""
        to_delete = set(items)
        kept = []
        for item in self.items:
            if item not in to_delete:
                kept.append(item)
                continue
            for transcription in item.transcriptions:
                transcription.cancel()
            self._outbox.put("conversation.item.deleted", item_id=item.id)
        self.items = kept

    def truncate(self, item: ConversationItem, audio_end_ms: int) -> None:
        """Cut a spoken reply to what the user heard, so that the thinker assumes no more."""
        item.truncate(audio_end_ms / 1000)
        self._outbox.put(
            "conversation.item.truncated",
            item_id=item.id,
            content_index=0,
            audio_end_ms=audio_end_ms,
        )

    def played_ms_of_unfinished_replies(self) -> dict[ConversationItem, int]:
        """Return how far the client has got in each reply that it has not played to the end."""
        now = time.monotonic()
        played_ms = {}
        for item in self.items:
            if item.playback and (item.playback.ends_at > now or item.status == "in_progress"):
                played_ms[item] = int(1000 * item.playback.played_seconds(now))
        return played_ms

    def playback_ends_at(self) -> float:
        """Return the `time.monotonic()` at which the client will have played every reply."""
        return max((item.playback.ends_at for item in self.items if item.playback), default=0.0)

    def send_added(self, item: ConversationItem) -> None:
        self._send_item_event("conversation.item.added", item)

    def send_done(self, item: ConversationItem) -> None:
        self._send_item_event("conversation.item.done", item)

    def _send_item_event(self, event_type: str, item: ConversationItem) -> None:
        previous_item_id = self.previous_item_id(item)
        self._outbox.put(event_type, previous_item_id=previous_item_id, item=item.to_json())

    def _items_to_drop_for(
        self, new_item: ConversationItem, may_drop: bool
    ) -> list[ConversationItem]:
        """Return the oldest items that have to go for a new one to fit. Raise if it cannot fit."""
        size = ConversationSize([*self.items, new_item])
        to_drop = []
        for item in self.items:
            if not may_drop or size.exceeded_limit(self._limits) is None:
                break
            # A turn that was dropped before its transcript had been sent would be lost altogether.
            if item.role == "system" or item.status == "in_progress" or item.transcriptions:
                continue
            to_drop.append(item)
            size.subtract(item)

        limit_name = size.exceeded_limit(self._limits)
        if limit_name is None:
            return to_drop
        message = f"with this item the conversation would pass limits.{limit_name}"
        num_waiting = sum(len(item.transcriptions) for item in self.items)
        if num_waiting:
            message += f"; {num_waiting} of its turns still wait to be transcribed"
        raise RealtimeError("conversation_too_long", message, "item")


class ConversationSize:
    """What a list of items counts towards each of the pipeline's limits."""

    def __init__(self, items: Sequence[ConversationItem]) -> None:
        self._num_items = len(items)
        self._num_chars = sum(item.num_chars for item in items)
        self._num_media_bytes = sum(item.num_media_bytes for item in items)

    def subtract(self, item: ConversationItem) -> None:
        self._num_items -= 1
        self._num_chars -= item.num_chars
        self._num_media_bytes -= item.num_media_bytes

    def exceeded_limit(self, limits: Limits) -> str | None:
        """Return the name of a limit that the items exceed, or None if they fit."""
        if self._num_items > limits.max_messages:
            return "max_messages"
        if self._num_chars > limits.max_text_chars:
            return "max_text_chars"
        if self._num_media_bytes > limits.max_media_bytes:
            return "max_media_bytes"
        return None


async def wait_for_transcripts(items: Sequence[ConversationItem]) -> None:
    """Wait until each transcription of the items' audio has given its text, or has failed."""
    tasks = [task for item in items for task in item.transcriptions]
    if tasks:
        await asyncio.wait(tasks)


def is_only_noise(items: Sequence[ConversationItem]) -> bool:
    """Return whether there is nothing to answer because the last turn has no words, like a cough.

    A cough can cancel a reply before its first word. The question or the function's output before
    it then still needs its answer.
    """
    if not items:
        return False
    last = items[-1]
    part_types = {part.type for part in last.parts}
    if last.role != "user" or part_types != {"input_audio"}:
        return False

    for item in reversed(items):
        if item.type == "function_call":
            return True
        if item.type == "function_call_output":
            return False
        has_content = any(part.data or part.text for part in item.parts)
        if has_content and item.role != "system":
            return item.role != "user"
    return True


def without_oldest_turns(
    items: Sequence[ConversationItem], retention_ratio: float
) -> list[ConversationItem] | None:
    """Return the system messages and the latest turns, which are about that share of the items.

    At least one turn goes, and what is left begins with a message of the user's. If only one turn
    is left already, the result is None.
    """
    non_system = [index for index, item in enumerate(items) if item.role != "system"]
    possible_starts = [index for index in non_system[1:] if items[index].role == "user"]
    if not possible_starts:
        return None
    ideal_start = len(items) * (1 - retention_ratio)
    start = next((index for index in possible_starts if index >= ideal_start), possible_starts[-1])
    return [item for index, item in enumerate(items) if index >= start or item.role == "system"]


def items_not_yet_read(items: Sequence[ConversationItem]) -> list[ConversationItem]:
    """Return the items that a speech-only session has not yet read aloud."""
    start = 0
    for index, item in enumerate(items):
        if item.playback or item.is_spoken_for:
            start = index + 1
    return list(items[start:])


def text_to_read(items: Sequence[ConversationItem]) -> str:
    """Return the text that a speech-only response reads aloud. System messages are not read."""
    parts = [part for item in items if item.role != "system" for part in item.parts]
    if any(part.data for part in parts):
        raise InvalidRequest("a speech-only model reads text, not audio or images", "input")
    return "\n".join(part.text for part in parts if part.text)

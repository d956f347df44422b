"""A session's items, in order and within bounds, and the messages that they amount to. Pure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.server.realtime.events import Refused
from omni_serve.server.realtime.playback import Playback
from omni_serve.server.tools import prompt_tool_call
from omni_serve.types.query import flattened


@dataclass(eq=False)
class Part:
    type: str
    text: str | None = None
    data: bytes | None = None
    """A file for the model. A listener's transcript takes the place of its audio."""
    error: Exception | None = None
    """Why there is no transcript."""

    def wire(self) -> dict[str, Any]:
        if self.type == "input_image":
            return {"type": self.type}
        return {
            "type": self.type,
            "text" if self.type.endswith("text") else "transcript": self.text,
        }


@dataclass(eq=False)
class Item:
    id: str
    type: str = "message"
    role: str | None = None
    parts: list[Part] = field(default_factory=list)
    call: dict[str, str] = field(default_factory=dict)
    """The fields of a function's call, or of its output."""
    status: str = "completed"
    playback: Playback | None = None

    def wire(self) -> dict[str, Any]:
        head = {"id": self.id, "object": "realtime.item", "type": self.type, "status": self.status}
        if self.role is None:
            return {**head, **self.call}
        return {**head, "role": self.role, "content": [part.wire() for part in self.parts]}

    @property
    def chars(self) -> int:
        own = sum(len(part.text or "") for part in self.parts) + sum(map(len, self.call.values()))
        return max(own, len(self.playback.text)) if self.playback else own

    @property
    def media_bytes(self) -> int:
        return sum(len(part.data or b"") for part in self.parts)

    def cut(self, seconds: float) -> None:
        """The client stopped playing here. A later cut replaces this one, even with more."""
        assert self.playback
        self.parts[0].text = self.playback.heard(seconds)
        self.playback.dry_at = 0.0


class Conversation:
    def __init__(self, limits: Limits) -> None:
        self.items: list[Item] = []
        self._limits = limits

    def find(self, id: str, param: str, code: str = "item_not_found") -> Item:
        for item in self.items:
            if item.id == id:
                return item
        raise Refused(code, f"the conversation has no item {id!r}", param)

    def before(self, item: Item) -> str | None:
        at = self.items.index(item)
        return self.items[at - 1].id if at else None

    def add(
        self,
        item: Item,
        after: str | None = None,
        may_drop: bool = True,
        unheard: Collection[Part] = (),
    ) -> list[Item]:
        """`after` is an id, or "root". Returns the items that had to go to make room.

        A turn stays while it is `unheard`: dropped before its transcript, it would be lost.
        """
        if any(other.id == item.id for other in self.items):
            message = f"the conversation has an item {item.id!r} already"
            raise Refused("item_create_duplicate_item_id", message, "item.id")
        at = len(self.items) if after is None else 0
        if after not in (None, "root"):
            at = self.items.index(self.find(str(after), "previous_item_id")) + 1
        items = [*self.items[:at], item, *self.items[at:]]
        room = _room(items, self._limits)
        dropped = []
        spare = (
            old
            for old in self.items
            if old.role != "system" and old.status != "in_progress"
            if not any(part in unheard for part in old.parts)
        )
        while passed := next((limit for limit, left in room.items() if left < 0), None):
            if not may_drop or (oldest := next(spare, None)) is None:
                message = f"with this item the conversation would pass limits.{passed}"
                if unheard:
                    message += f"; {len(unheard)} of its turns still wait to be transcribed"
                raise Refused("conversation_too_long", message, "item")
            dropped.append(oldest)
            room["max_messages"] += 1
            room["max_text_chars"] += oldest.chars
            room["max_media_bytes"] += oldest.media_bytes
        gone = set(dropped)
        self.items = [kept for kept in items if kept not in gone]
        return dropped


def _room(items: Sequence[Item], limits: Limits) -> dict[str, int]:
    return {
        "max_messages": limits.max_messages - len(items),
        "max_text_chars": limits.max_text_chars - sum(item.chars for item in items),
        "max_media_bytes": limits.max_media_bytes - sum(item.media_bytes for item in items),
    }


def check_input(items: Sequence[Item], limits: Limits) -> None:
    """A response's own items have a conversation's bounds: references can repeat a large one."""
    for limit, left in _room(items, limits).items():
        if left < 0:
            raise InvalidRequest(f"the items add up to more than limits.{limit}", "response.input")


def only_noise(items: Sequence[Item]) -> bool:
    """Whether the last turn is audio without words, and all before it has had its answer."""
    if not items or items[-1].role != "user" or not items[-1].parts:
        return False
    if any(part.type != "input_audio" for part in items[-1].parts):
        return False
    for item in reversed(items):
        # A reply that was cut before its first word has answered nothing.
        if item.call or any(part.data or part.text for part in item.parts):
            return item.role != "user" and item.type != "function_call_output"
    return True


def shortened(items: Sequence[Item], retention: float) -> list[Item] | None:
    """The system's items and the latest turns, about `retention` of all. None if one is left."""
    turns = [at for at, item in enumerate(items) if item.role == "user"]
    first = next((at for at, item in enumerate(items) if item.role != "system"), 0)
    starts = [at for at in turns if at > first]
    if not starts:
        return None
    start = next((at for at in starts if at >= len(items) * (1 - retention)), starts[-1])
    return [item for at, item in enumerate(items) if at >= start or item.role == "system"]


def messages(instructions: str, items: Sequence[Item], limits: Limits) -> list[dict[str, Any]]:
    """Neighbours of one role are joined: many chat templates want the roles to alternate."""
    turns: list[dict[str, Any]] = []

    def turn(role: str | None) -> dict[str, Any]:
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        return turns[-1]

    if instructions.strip():
        turn("system")["content"].append({"type": "text", "text": instructions})
    ids = set()
    for item in items:
        if item.type == "function_call":
            ids.add(id := item.call["call_id"])
            call = prompt_tool_call(id, item.call["name"], item.call["arguments"], limits)
            turn("assistant").setdefault("tool_calls", []).append(call)
        elif item.type == "function_call_output" and (id := item.call["call_id"]) in ids:
            output = [{"type": "text", "text": item.call["output"]}]
            turns.append({"role": "tool", "tool_call_id": id, "content": output})
        for part in item.parts:
            if part.data:
                kind = part.type.removeprefix("input_")
                turn(item.role)["content"].append({"type": kind, "data": part.data})
            elif part.text and part.text.strip():
                turn(item.role)["content"].append({"type": "text", "text": part.text})
    if not turns:
        raise InvalidRequest("there is nothing to answer: add an item, or instructions", "input")
    return [{**message, "content": flattened(message["content"])} for message in turns]


def since_last_spoken(items: Sequence[Item]) -> list[Item]:
    start = max((at + 1 for at, item in enumerate(items) if item.playback), default=0)
    return list(items[start:])


def to_read(items: Sequence[Item]) -> str:
    """What a speech-only model reads aloud."""
    parts = [part for item in items if item.role != "system" for part in item.parts]
    if any(part.data for part in parts):
        raise InvalidRequest("a speech-only model reads text, not audio or images", "input")
    return "\n".join(part.text for part in parts if part.text)

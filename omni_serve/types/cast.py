"""The voices that tags in a request's text may change to."""

import re

import msgspec

from omni_serve.errors import InvalidRequest

MOST_BLENDED = 8
BLENDED = re.compile(r"\s*([\w-]{1,100})\s*(\([\d.]{1,12}\))?\s*")


class AllowedVoices(msgspec.Struct, frozen=True, kw_only=True):
    voices: dict[str, str | None]
    """Each name on offer, in lower case, and the engine's name for it. Empty for the request's own
    recording or file. None for one that only a request of its own can have."""
    blends: bool = False
    open: bool = False
    """Whether any other name or path goes to the engine as it is."""

    def find(self, name: str) -> str:
        if name.lower() in self.voices:
            if (own := self.voices[name.lower()]) is None:
                cause = "it is another model's, a recording or a file"
                raise InvalidRequest(f"a tag cannot change to the voice {name!r}: {cause}", "input")
            return own
        matches = [BLENDED.fullmatch(part) for part in name.split("+", MOST_BLENDED)]
        parts = [(self.voices.get(m[1].lower()) or "+", m[2] or "") for m in matches if m]
        listed = len(parts) == len(matches) and not any("+" in own for own, _ in parts)
        if self.blends and listed and len(parts) <= MOST_BLENDED:
            return "+".join(own + weight for own, weight in parts)
        if self.open:
            return name
        raise InvalidRequest(f"a tag names the unknown voice {name[:100]!r}", "input")

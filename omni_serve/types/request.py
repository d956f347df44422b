"""What every stage knows about a request. The prompt itself goes only to the first stage."""

from typing import Any

import msgspec

from omni_serve.types.cast import AllowedVoices
from omni_serve.types.voice import Voice

SAMPLE_RATE = 24_000
"""The rate of all audio that a caller receives."""


class Request(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    seed: int = 0
    """The source of all of this request's randomness: given or drawn, 0 <= seed < 2**63."""
    live: bool = True
    """Someone is listening. Batch requests may take larger chunks."""
    verbatim: bool = False
    in_pieces: bool = False
    """Whether the verbatim text is still being written."""
    spoken: bool = False
    """Whether the caller asked for audio."""
    voice: str | None = None
    """The engine's own name for the voice, after the YAML's `voices` map."""
    voice_value: Voice | None = None
    """A recording, a description or a language, for an engine whose `Abilities` take them."""
    speed: float = 1.0
    """The front stretches the audio to it. Engines ignore it; the scheduler's clock does not."""
    spoken_form: bool = True
    """Whether a cascade rewrites numbers, Markdown and the like before speaking."""
    pronunciations: dict[str, str] = {}
    """Its own, which win over the pipeline's."""
    allows_tags: bool = False
    """Whether the caller said so outright: then `[word](/plain/)` is IPA, and no link."""
    cast: AllowedVoices | None = None
    """None: tags may not change its voice."""
    sampling: dict[str, Any] = {}
    """Overrides of the text stage's `sampling`."""
    talker_sampling: dict[str, Any] = {}
    """Overrides of `sampling` for a later stage whose engine `takes_talker_sampling`."""

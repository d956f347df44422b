"""What every stage knows about a request. The prompt itself goes only to the first stage."""

from typing import Any

import msgspec

from omni_serve.types.voice import AllowedVoices, Voice

SAMPLE_RATE = 24_000
"""The rate of all audio that a caller receives."""


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """One request's options, checked and resolved by the client."""

    id: str
    seed: int = 0
    """The source of all of this request's randomness: given or drawn, 0 <= seed < 2**63."""
    live: bool = True
    """Whether someone waits to hear the audio. Batch requests may take larger chunks."""
    verbatim: bool = False
    """Whether the prompt is to be read aloud, and not answered."""
    in_pieces: bool = False
    """Whether the verbatim text is still being written."""
    spoken: bool = False
    """Whether the caller asked for audio."""
    voice: str | None = None
    """The engine's own name for the voice, after the YAML's `voices` map."""
    voice_value: Voice | None = None
    """A recording, a description or a language, for an engine whose `Abilities` take them."""
    speed: float = 1.0
    """The client stretches the audio to this speed. The scheduler counts it; engines ignore it."""
    spoken_form: bool = True
    """Whether a cascade rewrites numbers, Markdown and the like before speaking."""
    pronunciations: dict[str, str] = {}
    """The request's own pronunciations, which win over the pipeline's."""
    allows_plain_ipa: bool = False
    """Whether `[word](/plain/)` is IPA and no link. It is if the caller set `allow_voice_tags`."""
    allowed_voices: AllowedVoices | None = None
    """The voices that tags in the text may change to. With None they may not change it."""
    sampling: dict[str, Any] = {}
    """Overrides of the text stage's `sampling`."""
    talker_sampling: dict[str, Any] = {}
    """Overrides of `sampling` for a later stage whose engine `takes_talker_sampling`."""

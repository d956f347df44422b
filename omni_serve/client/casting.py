"""Decides which voices the tags in a request's text may name."""

from functools import lru_cache
from typing import Literal

from msgspec.structs import replace

from omni_serve.errors import InvalidRequest
from omni_serve.pipeline.routes import Branch
from omni_serve.text.segmenter import BLOCKS
from omni_serve.text.tags import named_voices
from omni_serve.types.cast import AllowedVoices
from omni_serve.types.request import Request
from omni_serve.voices.registry import ResolvedVoice, VoiceRegistry
from omni_serve.voices.request import VoiceRequest

Allowance = bool | Literal["listed"] | None
"""`listed`: only the voices on offer. None is True, except that no link is taken for IPA."""


class Casting:
    def __init__(self, voices: VoiceRegistry) -> None:
        self._voices = voices
        self._offered = lru_cache(16)(self._resolved)

    def allowed(
        self, request: Request, choice: ResolvedVoice, allowance: Allowance, text: str | None
    ) -> Request:
        """`text` is the prompt, if that is all there."""
        if allowance not in (None, False, True, "listed"):
            message = f"allow_voice_tags is True, False or 'listed', not {allowance!r:.60}"
            raise InvalidRequest(message, "allow_voice_tags")
        request = replace(request, allows_tags=bool(allowance))
        able = self._voices.abilities(choice.branch)
        directed = request.spoken and request.spoken_form
        if allowance is False or not (directed and able.changes_voice):
            return request
        stored = self._voices.store.voices.values() if self._voices.store else ()
        aliases = tuple(one.facts.voice for one in stored)
        voices = self._offered(choice.branch, tuple(self._voices.names), aliases)
        if choice.kind and choice.label:
            voices = voices | {choice.label.lower(): ""}
        # What a thinker writes is not the caller's own word, so it never opens a path.
        open = request.verbatim and allowance != "listed"
        cast = AllowedVoices(voices=voices, blends=able.blends, open=open)
        if request.verbatim and text and not cast.open:  # too late for a status once audio has left
            for name in named_voices(BLOCKS.sub(" ", text)):
                cast.find(name)
        return replace(request, cast=cast)

    def _resolved(
        self, branch: Branch, names: tuple[str, ...], aliases: tuple[str | None, ...]
    ) -> dict[str, str | None]:
        """`aliases` only tells the cache when a stored name has come to mean another voice."""
        first = next(iter(self._voices.abilities(branch).voices), None)
        choices = {name.lower(): self._voices.resolve(VoiceRequest(name=name)) for name in names}
        return {
            name: (choice.name or first) if choice.branch == branch and not choice.kind else None
            for name, choice in choices.items()
        }

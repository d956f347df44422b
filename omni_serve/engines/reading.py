"""How a request's text is read for a model, given what the request allows and the model can do."""

import html
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from omni_serve.engines import Context
from omni_serve.errors import InvalidRequest
from omni_serve.text.direction import Director, Pause, Span
from omni_serve.text.pronunciations import Pronunciations, ipa_of
from omni_serve.text.reader import NO_IPA, Reader, Speaker
from omni_serve.types.request import Request

NO_PAUSES = "this model makes its own pauses: those that the text asks for were left out"
_NO_VOICES = "this model cannot change its voice within a text"
_SENTENCES = re.compile(r"(?s).{1,300}(?:[.!?]\s|\n|\Z)|.{1,300}\s|.{1,300}")


def reader_for(context: Context, pronunciations: Mapping[str, str], **options: Any) -> Reader:
    """`pronunciations` are the pipeline's. The request's own win over them."""
    request = context.request
    if request.pronunciations and not request.spoken_form:
        context.warn("pronunciations have no effect without spoken_form")
    return Reader(
        context.language,
        {**pronunciations, **request.pronunciations},
        as_written=not request.spoken_form,
        warn=context.warn,
        speakers=cache(partial(_speaker, context)),
        takes_ipa=context.abilities.takes_phonemes,
        allows_tags=request.allows_tags,
        **options,
    )


def _speaker(context: Context, name: str) -> Speaker | None:
    try:
        if not context.abilities.changes_voice:
            raise InvalidRequest(_NO_VOICES)
        if context.request.cast is None:
            raise InvalidRequest("a change of voice needs allow_voice_tags")
        if voice := context.request.cast.find(name):
            return Speaker(voice, context.language_of(voice))
    except InvalidRequest as error:
        context.warn(f"the voice did not change: {error}")
        return None
    return Speaker(None, context.language)


def undirected(text: str, request: Request, warn: Callable[[str], None]) -> str:
    """For a model that reads text as it is written: no tag is left, and respellings are made."""
    if not request.spoken_form:
        return text
    pronunciations = Pronunciations(request.pronunciations)

    def refuse(name: str) -> bool:
        warn(f"the voice did not change: {_NO_VOICES}")
        return False

    def say(written: str, said: str) -> str:
        if ipa_of(said):
            warn(NO_IPA)
        return written if ipa_of(said) else said

    def respelt(sentence: re.Match[str]) -> str:
        if not (rule := pronunciations.rule(sentence[0], say, warn)):
            return sentence[0]
        return rule[0].sub(lambda match: rule[1](match) or match[0], sentence[0])

    director, parts = Director(warn, refuse, request.allows_tags), []
    for event in director.feed(text, last=True):
        if isinstance(event, str):
            parts.append(html.unescape(event) if director.in_ssml else event)
        elif isinstance(event, Span):
            if event.alias is None:
                warn(NO_IPA if event.ipa else "this model does not take <say-as>")
            parts.append(event.alias or html.unescape(event.written))
        elif isinstance(event, Pause):
            warn(NO_PAUSES)
            parts.append(" ")
    return _SENTENCES.sub(respelt, "".join(parts))

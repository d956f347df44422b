"""Reads a request's text for a talker, given what the request allows and the model can do."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Annotated

import msgspec
from pydantic import Field

from omni_serve.config.schema import Count, Section, Stage
from omni_serve.engines import Context
from omni_serve.errors import InvalidRequest
from omni_serve.payload import Chunk, Payload
from omni_serve.text.frontend import NO_IPA, SpeechPiece, TaggedVoice, TextFrontend, spoken_form
from omni_serve.text.parser import SpanParser
from omni_serve.text.pronunciations import PronunciationTable
from omni_serve.text.spans import MarkedWord, ParsedText, Pause, SkippedBlock
from omni_serve.types.request import Request
from omni_serve.types.results import SpokenPiece

_NO_VOICE_CHANGE = "this model cannot change its voice within a text"
_SENTENCES = re.compile(r"(?s).{1,300}(?:[.!?]\s|\n|\Z)|.{1,300}\s|.{1,300}")


class ReadingArgs(Section):
    """The `processor_args` that every processor which calls `read_aloud` has."""

    pronunciations: dict[Annotated[str, Field(pattern=r"\S")], str] = Field(
        default={},
        description="Words or phrases as written, and what to say for them: other words, or, for "
        "a talker that takes phonemes, `/IPA/`. A key without capitals matches any letter case.",
    )
    first_clause_words: Count | None = Field(
        default=3,
        description="Speech begins at the first comma, colon or dash after this many words. With "
        "`null`, it waits for the whole sentence.",
    )
    model_tags: list[Annotated[str, Field(pattern=r"^\S(.*\S)?$", max_length=100)]] = Field(
        default=[],
        description="The tags that the talker's model knows, such as `<laugh>` or `[sigh]`. They "
        "reach it exactly as they are written, where other markup is taken out.",
    )


def model_tags_of(stages: Iterable[Stage]) -> list[str]:
    """The `model_tags` of these stages, for whoever parses text before their processors do."""
    return [tag for stage in stages for tag in stage.input.processor_args.get("model_tags", ())]


def pause_payload(seconds: float) -> Payload:
    """What a processor yields for a pause. The runtime makes it, unless the engine does."""
    return {"text": "", "pause": seconds}


def pause_in_field(chunk: Chunk, field: str, context: Context) -> Iterator[Payload]:
    """Yield the pause that the chunk's `field` asks for, if it has that field."""
    if field in chunk.payload:
        context.silence += chunk[field]
        yield pause_payload(chunk[field])


def compile_rules() -> None:
    """Compile the rules for English now, so that the first request does not wait for that."""
    spoken_form("Yes, Dr. Lee and I paid $40 for 2 kg in 1906.")


def read_aloud(
    chunk: Chunk,
    context: Context,
    pronunciations: Mapping[str, str],
    *,
    first_clause_words: int | None,
    first_sentence_chars: int = 0,
    sentence_pause: float,
    paragraph_pause: float = 0.0,
    model_tags: Collection[str] = (),
) -> Iterator[SpeechPiece]:
    """Yield the pieces of speech that a processor's chunk completes, and report them as spoken.

    `pronunciations` are the pipeline's; the request's own win over them. The other options go to
    the text front end. Raises `InvalidRequest` if the voice cannot say most of the text.
    """
    request = context.request
    if "frontend" not in context.state:
        if request.pronunciations and not request.spoken_form:
            context.warn("pronunciations have no effect without spoken_form")
        context.state["frontend"] = TextFrontend(
            context.locale,
            {**pronunciations, **request.pronunciations},
            as_written=not request.spoken_form,
            is_reply=not request.verbatim,
            is_stream=request.in_pieces or not request.verbatim,
            first_clause_words=first_clause_words,
            first_sentence_chars=first_sentence_chars,
            sentence_pause=sentence_pause,
            paragraph_pause=paragraph_pause,
            warn=context.warn,
            find_voice=cache(partial(_find_voice, context)),
            takes_ipa=context.abilities.takes_phonemes,
            # A talker that says phonemes gets them by the rules of one language.
            checks_script=context.abilities.takes_phonemes,
            allows_plain_ipa=request.allows_plain_ipa,
            model_tags=model_tags,
            reads_digits=not context.abilities.takes_phonemes,
        )
    frontend: TextFrontend = context.state["frontend"]
    for piece in frontend.read(_text_of(chunk), chunk.last):
        context.spoken.append(SpokenPiece(piece.text, frontend.take_applied_pronunciations()))
        if piece.is_tagged_pause:
            context.silence += piece.pause
        yield piece
    applied_without_a_piece = frontend.take_applied_pronunciations()
    if applied_without_a_piece:
        context.spoken.append(SpokenPiece("", applied_without_a_piece))


def strip_tags_and_respell(
    text: str, request: Request, warn: Callable[[str], None]
) -> list[str | Pause]:
    """Prepare a whole text for a model that reads it as written: strip its tags, and respell it.

    Returns its pauses, and the stretches of text around them.
    """
    if not request.spoken_form:
        return [text]

    def refuse_voice(name: str) -> bool:
        warn(f"the voice did not change: {_NO_VOICE_CHANGE}")
        return False

    parser = SpanParser(
        warn, refuse_voice, allows_plain_ipa=request.allows_plain_ipa, is_markdown=False
    )
    table = PronunciationTable(request.pronunciations)

    def respelt(parts: list[str]) -> str:
        return _SENTENCES.sub(lambda match: _respell(match[0], table, warn), "".join(parts))

    stretches: list[str | Pause] = []
    parts = []
    for span in parser.feed(text, last=True):
        if isinstance(span, str):
            parts.append(span)
        elif isinstance(span, MarkedWord):
            if span.ipa:
                warn(NO_IPA)
            if span.say_as:
                warn("this model does not take <say-as>")
            parts.append(span.alias or span.written)
        elif isinstance(span, Pause):
            stretches += [respelt(parts), span]
            parts = [" "]
        elif isinstance(span, SkippedBlock):
            warn(span.warning)
            parts.append(" ")
    return [*stretches, respelt(parts)]


def _text_of(chunk: Chunk) -> str | ParsedText:
    if "parsed" in chunk.payload:
        return msgspec.convert(chunk["parsed"], ParsedText)
    if chunk.payload:
        return chunk["text"]
    return ""


def _find_voice(context: Context, name: str) -> TaggedVoice | None:
    """Resolve the name in a voice tag, or warn that the voice does not change."""
    allowed_voices = context.request.allowed_voices
    try:
        if not context.abilities.changes_voice:
            raise InvalidRequest(_NO_VOICE_CHANGE)
        if allowed_voices is None:
            raise InvalidRequest("a change of voice needs allow_voice_tags")
        engine_name = allowed_voices.find(name)
        if not engine_name:  # It is the request's own recording or file.
            return TaggedVoice(None, context.locale)
        return TaggedVoice(engine_name, context.language_of(engine_name))
    except InvalidRequest as error:
        context.warn(f"the voice did not change: {error}")
        return None


def _respell(sentence: str, table: PronunciationTable, warn: Callable[[str], None]) -> str:
    respelt = ""
    copied = 0
    for match in table.find(sentence, warn):
        if match.ipa:
            warn(NO_IPA)
        elif match.said:
            respelt += sentence[copied : match.start] + match.said
            copied = match.end
    return respelt + sentence[copied:]

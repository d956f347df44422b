"""A cascade: any thinker's text, read aloud by any talker that takes sentences."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from omni_serve.config.schema import Count, Section
from omni_serve.engines import Context, processor
from omni_serve.engines.reading import reader_for
from omni_serve.payload import Chunk, Payload
from omni_serve.text.reader import Reader, spoken_form
from omni_serve.types.results import SpokenPiece

# The rules are compiled now, not during the first request.
spoken_form("Yes, Dr. Lee and I paid $40 for 2 kg in 1906.")

_LONG_SENTENCE_CHARS = 120


class Args(Section):
    pronunciations: dict[Annotated[str, Field(pattern=r"\S")], str] = {}
    """Words or phrases as written, and what to say for them: other words, or `/IPA/`."""
    first_clause_words: Count | None = 3
    """Speech begins at the first comma, colon or dash after this many words. None: it waits for
    the whole sentence."""
    sentence_pause: float = Field(default=0.25, ge=0, le=10)
    paragraph_pause: float = Field(default=0.6, ge=0, le=10)


@processor(needs=["text"], gives=["text", "pause", "words"], args=Args, reads_aloud=True)
def thinker2talker(chunk: Chunk, context: Context) -> Iterator[Payload]:
    """One payload for each piece of speech, as soon as the text shows that it is complete."""
    if "reader" not in context.state:
        context.state["reader"] = _reader(context)
    reader: Reader = context.state["reader"]
    pieces = reader.feed(chunk["text"]) if chunk.payload else []
    if chunk.last:
        pieces += reader.close()
    for piece in pieces:
        context.spoken.append(SpokenPiece(piece.text, dict(reader.applied)))
        context.silence += piece.pause * piece.asked_for
        payload = {"text": piece.text, "pause": piece.pause, "words": [*map(list, piece.words)]}
        # Only a talker whose `Abilities` ask for these is ever given them.
        directed = {"phonemes": piece.phonemes, "voice": piece.voice}
        yield payload | {name: value for name, value in directed.items() if value}


def _reader(context: Context) -> Reader:
    args: Args = context.args or Args()
    whole = context.request.verbatim and not context.request.in_pieces
    return reader_for(
        context,
        args.pronunciations,
        first_clause_words=args.first_clause_words,
        # A cut costs some prosody, and where the text is all there it saves only the talker's time.
        first_sentence_chars=_LONG_SENTENCE_CHARS if whole else 0,
        sentence_pause=args.sentence_pause,
        paragraph_pause=args.paragraph_pause,
    )

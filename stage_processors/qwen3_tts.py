"""What any text means to Qwen3-TTS's talker, and its talker to its vocoder."""

import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from omni_serve.config.schema import Count, Section
from omni_serve.engines import Context, processor
from omni_serve.engines.chunking import Chunking, growing
from omni_serve.engines.reading import NO_PAUSES, reader_for
from omni_serve.payload import Chunk, Payload
from omni_serve.text.reader import spoken_form
from omni_serve.types.results import SpokenPiece

# The rules are compiled now, not during the first request.
spoken_form("Yes, Dr. Lee and I paid $40 for 2 kg in 1906.")

_UNSPACED = re.compile(r"[\u3000-\u9fff\uff00-\uffef][\"'”’)]*\Z")
"""Chinese and Japanese have no space after a sentence."""
_CUT = "the speech was cut: the model did not end it within the limit for its text"


class Args(Section):
    pronunciations: dict[Annotated[str, Field(pattern=r"\S")], str] = {}
    """Words or phrases as written, and what to say for them."""
    first_clause_words: Count | None = 3
    """Speech begins at the first comma, colon or dash after this many words. None: it waits for
    the whole sentence."""
    part_bytes: Count = 400
    """A part ends with the sentence that brings it to this size in UTF-8, which in any of the
    languages is about half a minute of speech. At twice the size it ends in mid-sentence."""


@processor(needs=["text"], gives=["text", "begins"], args=Args, reads_aloud=True)
def thinker2talker(chunk: Chunk, context: Context) -> Iterator[Payload]:
    """A sentence at a time, and several in a part, so that the voice flows from one to the next."""
    args, state = context.args or Args(), context.state
    if not state:
        reader = reader_for(
            context,
            args.pronunciations,
            first_clause_words=args.first_clause_words,
            # The model makes its own pauses. This one only marks the end of a sentence.
            sentence_pause=1,
        )
        state.update(reader=reader, size=0)
    pieces = state["reader"].feed(chunk["text"]) if chunk.payload else []
    if chunk.last:
        pieces += state["reader"].close()
    context.spoken += [SpokenPiece(piece.text, dict(state["reader"].applied)) for piece in pieces]
    if any(piece.asked_for for piece in pieces):
        context.warn(NO_PAUSES)
    for piece in (piece for piece in pieces if piece.text):
        begins = not state["size"]
        yield {"text": piece.text if begins else state["gap"] + piece.text, "begins": begins}
        state["gap"] = "" if _UNSPACED.search(piece.text) else " "
        state["size"] += len(piece.text.encode())
        if state["size"] >= args.part_bytes * (1 if piece.pause == 1 else 2):
            state["size"] = 0


@processor(needs=("codes", "reference"), gives=("codes", "reference", "warnings"), args=Chunking)
def talker2vocoder(chunk: Chunk, context: Context) -> Iterator[Payload]:
    """A cloned voice's own codes come first, and then chunks that grow."""
    if "reference" in chunk.payload:
        yield {"codes": (), "reference": chunk["reference"]}
    yield from growing(chunk, context)
    if chunk.finish_reason == "length":
        yield {"codes": (), "warnings": [_CUT]}

"""Qwen3-TTS's processors: text into sentences for its talker, codes into chunks for its vocoder.

The text is a thinker's reply, or a request's own text to read aloud.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import Field

from omni_serve.config.schema import Count
from omni_serve.engines import Context, processor
from omni_serve.engines.chunking import Chunking, growing_chunks
from omni_serve.engines.reading import ReadingArgs, pause_payload, read_aloud
from omni_serve.payload import Chunk, Payload
from omni_serve.types.results import SPEECH_CUT_WARNING

_UNSPACED = re.compile(r"[\u3000-\u9fff\uff00-\uffef][\"'”’)]*\Z")
"""Chinese and Japanese have no space after a sentence."""


class Qwen3TTSProcessorArgs(ReadingArgs):
    part_bytes: Count = Field(
        default=400,
        description="Long text is spoken in parts. A part ends with the sentence that brings it to "
        "this size in UTF-8, or in mid-sentence at twice the size. 400 bytes are about half a "
        "minute of speech in any of the languages.",
    )


@dataclass
class _OpenPart:
    num_bytes: int = 0
    separator: str = ""
    """What goes between its last piece and the next."""


@processor(needs=["text"], gives=["text", "begins"], args=Qwen3TTSProcessorArgs, reads_aloud=True)
def thinker2talker(chunk: Chunk, context: Context) -> Iterator[Payload]:
    """Yield a sentence at a time. Several make one part, so that the voice flows between them."""
    args: Qwen3TTSProcessorArgs = context.args or Qwen3TTSProcessorArgs()
    part: _OpenPart = context.state.setdefault("part", _OpenPart())
    pieces = read_aloud(
        chunk,
        context,
        args.pronunciations,
        first_clause_words=args.first_clause_words,
        sentence_pause=0.0,  # The model makes its own pauses.
        model_tags=args.model_tags,
    )
    for piece in pieces:
        if not piece.text:
            part.num_bytes = 0  # A pause ends the part.
            yield pause_payload(piece.pause)
            continue
        if part.num_bytes == 0:
            yield {"text": piece.text, "begins": True}
        else:
            yield {"text": part.separator + piece.text, "begins": False}
        part.separator = "" if _UNSPACED.search(piece.text) else " "
        part.num_bytes += len(piece.text.encode())
        is_full = part.num_bytes >= args.part_bytes and piece.ends_sentence
        if is_full or part.num_bytes >= 2 * args.part_bytes:
            part.num_bytes = 0


@processor(
    needs=("codes", "reference"),
    gives=("codes", "reference", "warnings"),
    args=Chunking,
    sees_pauses=True,
)
def talker2vocoder(chunk: Chunk, context: Context) -> Iterator[Payload]:
    """Yield the codes of a cloned voice's recording first, and then chunks that grow."""
    if "reference" in chunk.payload:
        yield {"codes": (), "reference": chunk["reference"]}
    yield from growing_chunks(chunk, context)
    if chunk.finish_reason == "length":
        yield {"codes": (), "warnings": [SPEECH_CUT_WARNING]}

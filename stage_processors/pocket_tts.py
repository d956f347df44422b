"""Pocket TTS's processors: text into sentences for its talker, latents into chunks for its vocoder.

The text is a thinker's reply, or a request's own text to read aloud.
"""

from collections.abc import Iterator

from pydantic import Field

from omni_serve.config.schema import Count
from omni_serve.engines import Context, processor
from omni_serve.engines.chunking import Chunking, growing_chunks
from omni_serve.engines.reading import ReadingArgs, pause_payload, read_aloud
from omni_serve.payload import Chunk, Payload
from omni_serve.types.results import SPEECH_CUT_WARNING


class PocketProcessorArgs(ReadingArgs):
    first_clause_words: Count | None = Field(
        default=None,
        description="Speech begins at the first comma, colon or dash after this many words, and "
        "the model says that clause as if it were a sentence. With `null`, it waits for the whole "
        "sentence.",
    )
    paragraph_pause: float = Field(
        default=0.35,
        ge=0,
        le=10,
        description="The seconds of silence between paragraphs, beside the model's own pause.",
    )


@processor(
    needs=["text"], gives=["text", "waits", "voice"], args=PocketProcessorArgs, reads_aloud=True
)
def thinker2talker(chunk: Chunk, context: Context) -> Iterator[Payload]:
    """Yield a sentence at a time. Those of a whole text wait to fill the talker's pieces.

    A sentence of a reply or of streamed text does not wait, since the next may be long in coming.
    """
    args: PocketProcessorArgs = context.args or PocketProcessorArgs()
    is_whole_text = context.request.verbatim and not context.request.in_pieces
    pieces = read_aloud(
        chunk,
        context,
        args.pronunciations,
        first_clause_words=None if is_whole_text else args.first_clause_words,
        sentence_pause=0.0,  # The model makes its own.
        paragraph_pause=args.paragraph_pause,
        model_tags=args.model_tags,
    )
    for piece in pieces:
        if piece.text:
            payload: Payload = {"text": piece.text, "waits": is_whole_text}
            if piece.voice:
                payload["voice"] = piece.voice
            yield payload
        if piece.pause:
            yield pause_payload(piece.pause)


@processor(needs=("codes", "begins"), gives=("codes", "reference"), args=Chunking, sees_pauses=True)
def talker2vocoder(chunk: Chunk, context: Context) -> Iterator[Payload]:
    """Yield chunks that grow. None holds frames of two pieces, since each has its own stream."""
    if "begins" in chunk.payload:
        yield from growing_chunks(Chunk({}, last=True), context)
        yield {"codes": (), "reference": chunk["codes"][:0]}
    yield from growing_chunks(chunk, context)
    if chunk.finish_reason == "length":
        context.warn(SPEECH_CUT_WARNING)

"""A cascade: any thinker's text, read aloud by any talker that takes sentences."""

from collections.abc import Iterator

from pydantic import Field

from omni_serve.engines import Context, processor
from omni_serve.engines.reading import ReadingArgs, read_aloud
from omni_serve.payload import Chunk, Payload

_LONG_SENTENCE_CHARS = 120


class CascadeArgs(ReadingArgs):
    sentence_pause: float = Field(
        default=0.25,
        ge=0,
        le=10,
        description="The seconds of silence after a sentence. A clause gets a third of it. A "
        "talker that does not read the field `pause`, such as a language model, makes its own.",
    )
    paragraph_pause: float = Field(
        default=0.6,
        ge=0,
        le=10,
        description="The seconds of silence between paragraphs, if that is the longer pause.",
    )


@processor(needs=["text"], gives=["text", "pause", "words"], args=CascadeArgs, reads_aloud=True)
def thinker2talker(chunk: Chunk, context: Context) -> Iterator[Payload]:
    """Yield a payload for each piece of speech, as soon as the text shows that it is complete."""
    args: CascadeArgs = context.args or CascadeArgs()
    first_sentence_chars = 0
    if context.request.verbatim and not context.request.in_pieces:
        # Cutting the first sentence at a comma gives earlier audio but worse prosody. If the whole
        # text is here, no thinker is being waited for, so only a long sentence is worth cutting.
        first_sentence_chars = _LONG_SENTENCE_CHARS
    pieces = read_aloud(
        chunk,
        context,
        args.pronunciations,
        first_clause_words=args.first_clause_words,
        first_sentence_chars=first_sentence_chars,
        sentence_pause=args.sentence_pause,
        paragraph_pause=args.paragraph_pause,
        model_tags=args.model_tags,
    )
    for piece in pieces:
        payload: Payload = {
            "text": piece.text,
            "pause": piece.pause,
            "words": [list(word) for word in piece.words],
        }
        # A piece has these two only for a talker whose `Abilities` ask for them.
        if piece.phonemes:
            payload["phonemes"] = piece.phonemes
        if piece.voice:
            payload["voice"] = piece.voice
        yield payload

"""What Qwen3-Omni's thinker means to its talker, and its talker to its vocoder."""

from collections.abc import Iterator

import numpy as np

from omni_serve.engines import Context, processor
from omni_serve.engines.chunking import Chunking, growing_chunks
from omni_serve.engines.reading import pause_in_field
from omni_serve.errors import InvalidRequest
from omni_serve.payload import Chunk, Payload

_SPECIAL_EMBEDS = ("tts_bos_embed", "tts_eos_embed", "tts_pad_embed")
_HEADER_TOKENS = 3
"""The tokens that open the reply: im_start, "assistant" and a new line."""


@processor(
    needs=(
        "prompt_embeds",
        "prompt_hidden",
        "prompt_positions",
        "media_mask",
        "user_mask",
        "header_start",
        "reply_embeds",
        "pause_before",
        "pause_after",
        *_SPECIAL_EMBEDS,
    ),
    gives=("prompt", "positions", "media_mask", "header", "reply", *_SPECIAL_EMBEDS),
)
def thinker2talker(chunk: Chunk, context: Context) -> Iterator[Payload]:
    """The talker reads the user's turns, then the reply as it is written."""
    if not chunk.payload:
        return
    # Each part of a long verbatim text brings a prompt of its own.
    if context.state.get("begun") and "prompt_embeds" not in chunk.payload:
        yield {"reply": chunk["reply_embeds"]}
        return
    context.state["begun"] = True
    embeds = chunk["prompt_embeds"]
    is_user = chunk["user_mask"]
    is_media = chunk["media_mask"]
    header_start = chunk["header_start"]
    header_end = header_start + _HEADER_TOKENS
    if header_start < 0 or len(embeds) < header_end or not is_user.any():
        raise InvalidRequest(
            "to be spoken, a prompt needs a user turn and must end in an open assistant turn, "
            "as the chat template writes them",
            "messages",
        )
    prompt = embeds.copy()
    prompt[is_media] = chunk["prompt_hidden"]
    # The turns that are left out leave no gaps.
    positions = chunk["prompt_positions"] - np.cumsum(~is_user, dtype=np.float32)
    yield from pause_in_field(chunk, "pause_before", context)
    yield {
        "prompt": prompt[is_user],
        "positions": positions[:, is_user],
        "media_mask": is_media[is_user],
        "header": embeds[header_start:header_end],
        "reply": np.concatenate([embeds[header_end:], chunk["reply_embeds"]]),
        **{name: chunk[name] for name in _SPECIAL_EMBEDS},
    }
    yield from pause_in_field(chunk, "pause_after", context)


@processor(needs=("codes",), gives=("codes",), args=Chunking, sees_pauses=True)
def talker2code2wav(chunk: Chunk, context: Context) -> Iterator[Payload]:
    """Group frames into chunks: small ones for the first audio, then larger and cheaper ones."""
    return growing_chunks(chunk, context)

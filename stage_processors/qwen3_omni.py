"""What Qwen3-Omni's thinker means to its talker, and its talker to its vocoder."""

from collections.abc import Iterator

import numpy as np

from omni_serve.engines import Context, processor
from omni_serve.engines.chunking import Chunking, growing
from omni_serve.errors import InvalidRequest
from omni_serve.payload import Chunk, Payload

_TTS = ("tts_bos_embed", "tts_eos_embed", "tts_pad_embed")
_HEADER = 3
"""The tokens that open the reply: im_start, "assistant" and a new line."""


@processor(
    needs=(
        *("prompt_embeds", "prompt_hidden", "prompt_positions", "media_mask", "user_mask"),
        *("header_start", "reply_embeds", *_TTS),
    ),
    gives=("prompt", "positions", "media_mask", "header", "reply", *_TTS),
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
    embeds, start = chunk["prompt_embeds"], chunk["header_start"]
    user, media = chunk["user_mask"], chunk["media_mask"]
    if start < 0 or len(embeds) < start + _HEADER or not user.any():
        raise InvalidRequest(
            "to be spoken, a prompt needs a user turn and must end in an open assistant turn, "
            "as the chat template writes them",
            "messages",
        )
    prompt = embeds.copy()
    prompt[media] = chunk["prompt_hidden"]
    # The turns that are left out leave no gaps.
    positions = chunk["prompt_positions"] - np.cumsum(~user, dtype=np.float32)
    yield {
        "prompt": prompt[user],
        "positions": positions[:, user],
        "media_mask": media[user],
        "header": embeds[start : start + _HEADER],
        "reply": np.concatenate([embeds[start + _HEADER :], chunk["reply_embeds"]]),
        **{name: chunk[name] for name in _TTS},
    }


@processor(needs=("codes",), gives=("codes",), args=Chunking)
def talker2code2wav(chunk: Chunk, context: Context) -> Iterator[Payload]:
    """Groups frames into chunks: small while a listener waits, larger and cheaper later."""
    return growing(chunk, context)

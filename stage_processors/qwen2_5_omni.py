"""What Qwen2.5-Omni's thinker means to its talker. The vocoder takes the talker's codes as is."""

from collections.abc import Iterator

import numpy as np

from omni_serve.engines import Context, processor
from omni_serve.engines.reading import pause_in_field
from omni_serve.payload import Chunk, Payload

_SPECIAL_EMBEDS = ("tts_bos_embed", "tts_eos_embed", "tts_pad_embed")


@processor(
    needs=(
        "prompt_embeds",
        "prompt_hidden",
        "prompt_positions",
        "media_mask",
        "reply_embeds",
        "reply_hidden",
        "pause_before",
        "pause_after",
        *_SPECIAL_EMBEDS,
    ),
    gives=("prompt", "positions", "reply", *_SPECIAL_EMBEDS),
)
def thinker2talker(chunk: Chunk, context: Context) -> Iterator[Payload]:
    """The talker reads the thinker's last state at every position, plus the embedding of text."""
    if not chunk.payload:
        return
    payload = {"reply": chunk["reply_hidden"] + chunk["reply_embeds"]}
    # Each part of a long verbatim text brings a prompt of its own.
    if not context.state.get("begun") or "prompt_embeds" in chunk.payload:
        context.state["begun"] = True
        hidden = chunk["prompt_hidden"]
        is_media = chunk["media_mask"][:, None]
        payload["prompt"] = np.where(is_media, hidden, hidden + chunk["prompt_embeds"])
        payload["positions"] = chunk["prompt_positions"]
        payload |= {name: chunk[name] for name in _SPECIAL_EMBEDS}
    yield from pause_in_field(chunk, "pause_before", context)
    yield payload
    yield from pause_in_field(chunk, "pause_after", context)

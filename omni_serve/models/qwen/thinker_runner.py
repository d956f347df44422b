"""The thinkers' forward pass: text and media positions, with three-axis position ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from omni_serve.generation.runner import Feed, Forward
from omni_serve.generation.torch.attention import use_attention
from omni_serve.generation.torch.runner import PackedRunner, Sizing
from omni_serve.models.qwen.media import Prompt
from omni_serve.payload.tensors import to_numpy


def _position_ids(prompts: Mapping[str, np.ndarray], feeds: Sequence[Feed]) -> torch.Tensor:
    """`[3, 1, packed tokens]`. After its prompt's positions, a request counts on from the last."""
    columns = []
    for feed in feeds:
        known = prompts[feed.id]
        beyond = np.arange(max(feed.start, known.shape[1]), feed.end) - known.shape[1] + 1
        columns += [known[:, feed.start : feed.end], known[:, -1:] + beyond]
    return torch.from_numpy(np.concatenate(columns, 1, dtype=np.float32))[:, None]


class ThinkerRunner(PackedRunner):
    def __init__(self, thinker: Any, size: Sizing, layer: int, whole_reply: bool) -> None:
        """`whole_reply`: whether states are exported after the prompt too."""
        # Later versions of transformers keep the text model one level down.
        model = getattr(thinker.model, "language_model", thinker.model)
        use_attention(model)
        super().__init__(model, size, [layer])
        self._head, self._whole_reply = thinker.lm_head, whole_reply
        self.prompts: dict[str, Prompt] = {}

    @torch.inference_mode()
    def embed(self, tokens: Sequence[int]) -> np.ndarray:
        return to_numpy(self._embed(tokens))

    def _embed(self, tokens: Sequence[int]) -> torch.Tensor:
        return self.model.embed_tokens(torch.tensor(tokens, dtype=torch.long, device=self.device))

    def forward(self, feeds: Sequence[Feed]) -> Forward:
        forward = super().forward(feeds)
        if not self._whole_reply:
            self.exporting -= {feed.id for feed in feeds if feed.sample}
        return forward

    def run(self, feeds: Sequence[Feed], rows: torch.Tensor) -> tuple[torch.Tensor, Any]:
        embeds = self._embed([token for feed in feeds for token in feed.tokens])
        visual = torch.zeros(1, len(embeds), dtype=torch.bool)
        deepstack, row = [], 0
        for feed in feeds:
            for start, item in self.prompts[feed.id].items:
                first, end = max(feed.start, start), min(feed.end, start + len(item.embeds))
                if first < end:
                    own = slice(first - start, end - start)
                    there = slice(row + first - feed.start, row + end - feed.start)
                    embeds[there] = item.embeds[own]
                    if item.deepstack:
                        visual[0, there] = True
                        deepstack.append([layer[own] for layer in item.deepstack])
            row += len(feed.tokens)
        options = {}
        if deepstack:
            options["visual_pos_masks"] = visual.to(self.device)
            options["deepstack_visual_embeds"] = list(map(torch.cat, zip(*deepstack, strict=True)))
        positions = {feed.id: self.prompts[feed.id].positions for feed in feeds}
        output = self.model(
            inputs_embeds=embeds[None],
            position_ids=_position_ids(positions, feeds).to(self.device),
            use_cache=False,
            output_hidden_states=self.exports(feeds),
            **options,
        )
        return self._head(output.last_hidden_state[0, rows]), output.hidden_states

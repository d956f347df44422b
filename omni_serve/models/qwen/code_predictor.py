"""Qwen3-Omni's code predictor: from a frame's first code, the other fifteen.

For a given batch size every shape here is fixed, no value is read on the host, and the randomness
is an input. That is what a CUDA graph needs to capture the whole loop.
"""

from typing import Any

import torch
from transformers import AttentionInterface

from omni_serve.backends.torch.attention import attend, use_attention

_STATIC = "omni_static"
# transformers fixes these, whatever the talker's own settings.
TOP_K, TOP_P = 50, 0.8


class CodePredictor:
    def __init__(self, predictor: Any) -> None:
        self._model, self._heads = predictor.model, predictor.lm_head
        self._config = config = predictor.config
        use_attention(predictor, _STATIC)
        self.device = predictor.device
        self.noise_shape = config.num_code_groups - 1, config.vocab_size
        positions = torch.arange(config.num_code_groups, device=self.device)[None]
        self._rotation = self._model.rotary_emb(self._heads[0].weight, positions)

    @torch.inference_mode()
    def __call__(
        self, state: torch.Tensor, first: torch.Tensor, noise: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The other codes, and the sum of all the frame's embeddings.

        `state` is the talker's last state and `first` the first code's embedding, `[batch, width]`.
        `noise` is uniform, `[batch, *noise_shape]`, or None to take the likeliest codes.
        """
        config, model = self._config, self._model
        shape = len(state), config.num_key_value_heads, config.num_code_groups, config.head_dim
        caches = state.new_empty(len(model.layers), 2, *shape)
        hidden = torch.stack([state, first], 1)
        codes, embeds = [], [first]
        for group, head in enumerate(self._heads):
            span = slice(group + 2 - hidden.shape[1], group + 2)
            rotation = tuple(part[:, span] for part in self._rotation)
            for layer, cache in zip(model.layers, caches, strict=True):
                hidden = layer(hidden, position_embeddings=rotation, static=(cache, span))
            logits = head(model.norm(hidden[:, -1])).float()
            codes.append(logits.argmax(-1) if noise is None else draw(logits, noise[:, group]))
            embeds.append(model.codec_embedding[group](codes[-1]))
            hidden = embeds[-1][:, None]
        return torch.stack(codes, 1), torch.stack(embeds, 1).sum(1)


def draw(logits: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    scores, codes = logits.topk(min(TOP_K, logits.shape[-1]))
    shares = scores.softmax(-1)
    scores = scores.masked_fill(shares.cumsum(-1) - shares >= TOP_P, -torch.inf)
    best = (scores - (-noise.gather(1, codes).log()).log()).argmax(-1, keepdim=True)
    return codes.gather(1, best)[:, 0]


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    static: tuple[torch.Tensor, slice],
    **_: Any,
) -> tuple[torch.Tensor, None]:
    (keys, values), span = static
    keys[:, :, span], values[:, :, span] = key, value
    output = attend(query, keys[:, :, : span.stop], values[:, :, : span.stop], scaling)
    return output.transpose(1, 2), None


AttentionInterface.register(_STATIC, _attention)

"""The code predictor: a small decoder that, from a frame's first code, chooses the others."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from omni_serve.generation.torch.attention import KeyValues, packed, use_attention
from omni_serve.generation.torch.sampling import gumbel_max


class CodePredictor:
    """`model` is a transformers decoder, and each further code has one head and one table.

    `project` takes the talker's width to the predictor's, where they differ.
    """

    def __init__(
        self,
        model: Any,
        heads: Sequence[Any],
        tables: Sequence[Any],
        *,
        top_k: int,
        top_p: float = 1.0,
        temperature: float = 1.0,
        project: Callable[[torch.Tensor], torch.Tensor] = lambda inputs: inputs,
    ) -> None:
        self._model, self._heads, self.tables, self._project = model, heads, tables, project
        self._top_k, self._top_p, self._temperature = top_k, top_p, temperature
        use_attention(model)
        self.noise_shape = len(heads), heads[0].out_features
        positions = torch.arange(len(heads) + 1, device=model.norm.weight.device)[None]
        self._rotation = model.rotary_emb(model.norm.weight, positions)

    def __call__(
        self,
        state: torch.Tensor,
        first: torch.Tensor,
        greedy: torch.Tensor,
        noise: torch.Tensor | None,
    ) -> torch.Tensor:
        """`state` is the talker's last state and `first` the first code's embedding.

        Rows that are `greedy` take the likeliest codes. `noise` is None if all are, and else
        uniform, `[batch, *noise_shape]`.
        """
        device, cache = state.device, None
        inputs = torch.stack([state, first], 1)
        codes: list[torch.Tensor] = []
        for group in range(len(self._heads)):
            if codes:
                inputs = self.tables[group - 1](codes[-1]).to(device)
            logits, cache = self.logits(inputs, group, cache)
            code = logits.argmax(-1, keepdim=True)
            if noise is not None:
                code = torch.where(greedy[:, None], code, self.draw(logits, noise[:, group]))
            codes.append(code)
        return torch.cat(codes, 1)

    def logits(self, inputs: torch.Tensor, group: int, cache: Any) -> tuple[torch.Tensor, Any]:
        """Of a further code, from the inputs that are new since `cache`, which starts as None."""
        hidden, cache = self.advance(self._project(inputs), group + 2, cache)
        return self._heads[group](hidden).float().to(inputs.device), cache

    def advance(self, hidden: torch.Tensor, length: int, cache: Any) -> tuple[torch.Tensor, Any]:
        """The last state, normalised, once these positions have brought the frame to `length`."""
        cache, count = cache or KeyValues(len(self._heads) + 1), hidden.shape[1]
        rotation = tuple(part[:, length - count : length] for part in self._rotation)
        with packed([cache], [count]):
            for layer in self._model.layers:
                hidden = layer(hidden, position_embeddings=rotation)
        return self._model.norm(hidden[:, -1]), cache

    def draw(self, logits: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        scores, codes = logits.topk(min(self._top_k or logits.shape[-1], logits.shape[-1]))
        if self._temperature != 1:
            scores = scores / self._temperature
        if self._top_p < 1:
            shares = scores.softmax(-1)
            scores = scores.masked_fill(shares.cumsum(-1) - shares >= self._top_p, -torch.inf)
        return codes.gather(1, gumbel_max(scores, noise.gather(1, codes)))

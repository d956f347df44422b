"""The Qwen-Omni thinkers' runner: text and media positions, with position ids on three axes."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from omni_serve.generation.runner import Feed, Forward
from omni_serve.generation.torch.attention import use_attention
from omni_serve.generation.torch.runner import HiddenStates, PackedRunner, Sizing
from omni_serve.models.qwen.media import MultimodalPrompt
from omni_serve.payload.tensors import to_numpy


class ThinkerRunner(PackedRunner):
    """Feeds embeddings, in which the encoders' features replace the media's placeholders."""

    def __init__(
        self, thinker: PreTrainedModel, size: Sizing, layer: int, whole_reply: bool
    ) -> None:
        """The states after `layer` are exported: the prompt's, and with `whole_reply` all."""
        # Later versions of transformers keep the text model one level down.
        model = getattr(thinker.model, "language_model", thinker.model)
        use_attention(model)
        super().__init__(model, size, [layer])
        self._lm_head = thinker.lm_head
        self._whole_reply = whole_reply
        self.prompts: dict[str, MultimodalPrompt] = {}
        """Each sequence's prompt, which the engine sets before it opens the sequence."""

    @torch.inference_mode()
    def embed(self, tokens: Sequence[int]) -> np.ndarray:
        """The rows of the thinker's embedding table, for the talker."""
        return to_numpy(self._embed(tokens))

    def forward(self, feeds: Sequence[Feed]) -> Forward:
        forward = super().forward(feeds)
        if not self._whole_reply:
            self.exporting -= {feed.id for feed in feeds if feed.sample}
        return forward

    def run(self, feeds: Sequence[Feed], rows: torch.Tensor) -> tuple[torch.Tensor, HiddenStates]:
        embeddings = self._embed([token for feed in feeds for token in feed.tokens])
        deepstack_options = self._place_media(feeds, embeddings)
        position_ids = self.position_ids(feeds).to(self.device)
        states = self.exports(feeds)
        return self._run_embeddings(embeddings, position_ids, rows, states, **deepstack_options)

    def run_tokens(
        self,
        tokens: torch.Tensor,
        position_ids: torch.Tensor,
        keep: torch.Tensor | int,
        states: bool,
    ) -> tuple[torch.Tensor, HiddenStates]:
        return self._run_embeddings(self.model.embed_tokens(tokens[0]), position_ids, keep, states)

    def is_plain_text(self, feed: Feed) -> bool:
        for start, media in self.prompts[feed.id].items:
            if start < feed.end and feed.start < start + len(media.embeds):
                return False
        return True

    def _run_embeddings(
        self,
        embeddings: torch.Tensor,
        position_ids: torch.Tensor,
        keep: torch.Tensor | int,
        states: bool,
        **options: object,
    ) -> tuple[torch.Tensor, HiddenStates]:
        output = self.model(
            inputs_embeds=embeddings[None],
            position_ids=position_ids,
            use_cache=False,
            output_hidden_states=states,
            **options,
        )
        rows = slice(-keep, None) if isinstance(keep, int) else keep
        return self._lm_head(output.last_hidden_state[0, rows]), output.hidden_states

    def _embed(self, tokens: Sequence[int]) -> torch.Tensor:
        return self.model.embed_tokens(torch.tensor(tokens, dtype=torch.long, device=self.device))

    def _place_media(self, feeds: Sequence[Feed], embeddings: torch.Tensor) -> dict[str, object]:
        """Write the features of the media that these feeds cover into the packed row.

        Returns the options by which Qwen3-Omni adds a picture's features at its first layers too.
        """
        is_visual = torch.zeros(1, len(embeddings), dtype=torch.bool)
        deepstack = []
        feed_row = 0
        for feed in feeds:
            for media_start, media in self.prompts[feed.id].items:
                start = max(feed.start, media_start)
                end = min(feed.end, media_start + len(media.embeds))
                if start >= end:
                    continue
                in_media = slice(start - media_start, end - media_start)
                in_row = slice(feed_row + start - feed.start, feed_row + end - feed.start)
                embeddings[in_row] = media.embeds[in_media]
                if media.deepstack:
                    is_visual[0, in_row] = True
                    deepstack.append([layer[in_media] for layer in media.deepstack])
            feed_row += len(feed.tokens)
        if not deepstack:
            return {}
        by_layer = [torch.cat(pieces) for pieces in zip(*deepstack, strict=True)]
        return {"visual_pos_masks": is_visual.to(self.device), "deepstack_visual_embeds": by_layer}

    def position_ids(self, feeds: Sequence[Feed]) -> torch.Tensor:
        """`[3, 1, packed tokens]`. After its prompt, a sequence counts on from the last id."""
        columns = [np.zeros((3, 0))]
        for feed in feeds:
            known = self.prompts[feed.id].positions
            num_known = known.shape[1]
            steps_beyond = np.arange(max(feed.start, num_known), feed.end) - num_known + 1
            columns.append(known[:, feed.start : feed.end])
            columns.append(known[:, -1:] + steps_beyond)
        return torch.from_numpy(np.concatenate(columns, 1, dtype=np.float32))[:, None]

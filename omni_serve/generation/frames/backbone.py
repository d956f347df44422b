"""A frame talker's backbone: a decoder that takes embeddings and gives hidden states."""

import torch
from transformers import PreTrainedModel

from omni_serve.generation.torch.attention import use_attention
from omni_serve.generation.torch.placement import use_threads
from omni_serve.kernels.llama.decoder import DecoderInput, Int8Decoder


class TorchBackbone:
    """A transformers decoder. With `position_axes`, its position ids have that many axes."""

    def __init__(self, decoder: PreTrainedModel, position_axes: int = 0) -> None:
        use_attention(decoder)
        self.decoder = decoder
        self.device: torch.device = decoder.device
        self.dtype: torch.dtype = decoder.dtype
        self.width: int = decoder.config.hidden_size
        self.context_length: int = decoder.config.max_position_embeddings
        self.position_columns = position_axes or 1
        self._has_axes = position_axes > 0

    def hidden_states(self, embeddings: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        """Run one packed row, inside `packed`. `position_ids` is `[row, position_columns]`."""
        position_ids = position_ids.T
        if self._has_axes:
            position_ids = position_ids[:, None]
        output = self.decoder(
            inputs_embeds=embeddings[None], position_ids=position_ids, use_cache=False
        )
        return output.last_hidden_state[0].to(self.device)

    def use_threads(self, threads: int) -> None:
        use_threads(threads)


class Int8Backbone:
    """A decoder on the int8 kernels. The rest of its model runs on the CPU in float32."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, decoder: Int8Decoder) -> None:
        self.decoder = decoder
        self.context_length = decoder.config.max_positions
        self._threads = 1

    def hidden_states(self, batch: list[DecoderInput]) -> torch.Tensor:
        output = self.decoder.forward(batch, head=None, threads=self._threads)
        return torch.from_numpy(output.hidden_states)

    def use_threads(self, threads: int) -> None:
        self._threads = threads
        # torch's idle threads would spin on the cores that the kernels need.
        use_threads(1)

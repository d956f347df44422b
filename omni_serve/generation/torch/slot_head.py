"""An output head that computes only the logits that a `SlotLayout` can ever allow."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from omni_serve.generation.slots import SlotLayout


def restrict_head(model: PreTrainedModel, layout: SlotLayout) -> None:
    """Spare the model the logits of its text tokens, if its head is a plain linear layer."""
    head = model.get_output_embeddings()
    if type(head) is nn.Linear:
        model.set_output_embeddings(_PartialHead(head, [*layout.code_ids, *layout.end_ids]))


class _PartialHead(nn.Module):
    """Gives a whole row of logits, in which those of all other tokens are 0.

    One pass serves all slots, so that its shapes are fixed and a CUDA graph can hold it.
    """

    def __init__(self, head: nn.Linear, ids: list[int]) -> None:
        super().__init__()
        self.vocab_size = head.out_features
        self.ids = torch.tensor(ids, device=head.weight.device)
        self.weight = nn.Parameter(head.weight[self.ids], requires_grad=False)
        self.bias = None
        if head.bias is not None:
            self.bias = nn.Parameter(head.bias[self.ids], requires_grad=False)

    def forward(self, hidden: Tensor) -> Tensor:
        computed = nn.functional.linear(hidden.to(self.weight.device), self.weight, self.bias)
        logits = computed.new_zeros(*hidden.shape[:-1], self.vocab_size)
        return logits.index_copy_(-1, self.ids, computed)

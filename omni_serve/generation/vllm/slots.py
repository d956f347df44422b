"""Keeps vLLM's tokens to a `SlotLayout`. vLLM imports this in the process that runs the model."""

from collections.abc import Callable
from functools import partial

import torch
from vllm import SamplingParams
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

from omni_serve.generation.slots import SlotLayout


class SlotLogitsProcessor(AdapterLogitsProcessor):
    """Reads a request's `extra_args`: its `slot_layout`, and `num_sent` of an earlier attempt."""

    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(
        self, params: SamplingParams
    ) -> Callable[[list[int], torch.Tensor], torch.Tensor] | None:
        arguments = params.extra_args or {}
        if "slot_layout" not in arguments:
            return None
        return partial(_masked, SlotLayout(**arguments["slot_layout"]), arguments["num_sent"])


def _masked(
    layout: SlotLayout, num_sent: int, output_ids: list[int], logits: torch.Tensor
) -> torch.Tensor:
    layout.mask(logits, num_sent + len(output_ids))
    return logits

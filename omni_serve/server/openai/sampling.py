"""From a chat request's sampling fields to the arguments of `AsyncOmni.stream`."""

from typing import Any

from omni_serve.server.openai.chat_body import ChatRequest, SamplingFields, StageSampling
from omni_serve.server.warnings import Warnings


def sampling_of(body: ChatRequest, talker_samples: bool, warnings: Warnings) -> dict[str, Any]:
    """`sampling_params_list` has the thinker's first, which wins, and then the talker's."""
    stages = body.sampling_params_list or [StageSampling()]
    longest = {"max_tokens": body.max_completion_tokens} if body.max_completion_tokens else {}
    seed = body.seed if stages[0].seed is None else stages[0].seed
    arguments = {"sampling": _given(body) | longest | _given(stages[0]), "seed": seed}
    for index, stage in enumerate(stages):
        param = f"sampling_params_list[{index}]"
        if index == 1 and talker_samples:
            arguments["talker_sampling"] = _given(stage)
        elif index:
            if stage.model_fields_set:
                warnings.add([f"{param} has no effect: no such stage samples for this request"])
            continue
        warnings.add(stage.unheeded(f"{param}."))
        if stage.seed not in (None, seed):
            warnings.add([f"{param}.seed has no effect: a request has one seed for all stages"])
    return arguments


def _given(fields: SamplingFields) -> dict[str, Any]:
    given = fields.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
    # Clients mean "the likeliest token only" by a top_p of 0, and "all" by a top_k of -1.
    if fields.top_p == 0:
        given["top_p"] = 1e-9
    if fields.top_k == -1:
        given["top_k"] = 0
    return given

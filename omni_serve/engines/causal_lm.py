"""The `transformers` engine: any causal language model, with its chat template."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from omni_serve.config.schema import Section, Stage
from omni_serve.engines import hub
from omni_serve.engines.base import Setup
from omni_serve.engines.decoding.checkpoint import checkpoint_folder
from omni_serve.engines.decoding.loop import Sampled
from omni_serve.engines.decoding.runner import Runner
from omni_serve.engines.decoding.text_engine import TextEngine
from omni_serve.errors import ConfigError
from omni_serve.payload import Field, Payload, per_request


class CausalLMArgs(Section):
    hidden_states: list[int] = []
    """Layers to export: 0 is the embeddings, n the state after n layers, -1 the final state."""


class CausalLM(TextEngine):
    Args = CausalLMArgs
    default_model = "HuggingFaceTB/SmolLM2-135M-Instruct"

    @classmethod
    def declare(cls, stage: Stage) -> Mapping[str, Field]:
        """`hidden_states` is `[positions, layers, width]`.

        The first chunk has the prompt's positions, and each later one that of the token before it.
        """
        if stage.engine_args.get("hidden_states"):
            return {**cls.outputs, "hidden_states": per_request()}
        return cls.outputs

    def __init__(self, setup: Setup) -> None:
        from transformers import AutoTokenizer

        self.layers = CausalLMArgs.model_validate(setup.stage.engine_args).hidden_states
        folder = checkpoint_folder(setup.stage.model or self.default_model)
        with hub.reading(folder):
            tokenizer = AutoTokenizer.from_pretrained(folder)
            runner, eos_ids = self._load(setup, folder)
        super().__init__(setup, tokenizer, runner, eos_ids or _ids(tokenizer.eos_token_id))

    def _load(self, setup: Setup, folder: str) -> tuple[Runner, list[int]]:
        """The runner, and the tokens that end a reply."""
        from transformers import AutoModelForCausalLM

        from omni_serve.engines.decoding.placement import Placement, use_threads
        from omni_serve.engines.decoding.torch_runner import runner_for

        use_threads(setup.threads)
        model = Placement.of(setup.stage).load(AutoModelForCausalLM, folder)
        depth = model.config.get_text_config().num_hidden_layers
        if any(not -depth - 1 <= layer <= depth for layer in self.layers):
            raise ConfigError(f"engine_args.hidden_states: the model has only {depth} layers")
        return runner_for(model, self.layers), _ids(model.generation_config.eos_token_id)

    def keeps_states(self, id: str) -> bool:
        return bool(self.layers) and "hidden_states" in self.jobs[id].wanted

    def more_fields(self, id: str, sampled: Sampled) -> Payload:
        if not sampled.states:
            return {}
        states = np.concatenate(sampled.states)
        # A resumed request has computed again what it had already sent.
        return {"hidden_states": states[-1:] if self.jobs[id].sent else states}


def _ids(value: Any) -> list[int]:
    return [] if value is None else [value] if isinstance(value, int) else list(value)

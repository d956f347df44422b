"""The `vllm` engine: a text engine whose tokens come from vLLM."""

from omni_serve.engines.base import Abilities, Setup
from omni_serve.generation.text.engine import PROMPTS, TextEngine
from omni_serve.generation.vllm.backend import VllmBackend
from omni_serve.generation.vllm.launch import VllmArgs


class Vllm(TextEngine):
    """A thinker for any model that vLLM serves. It takes whichever media the model takes."""

    Args = VllmArgs

    def __init__(self, setup: Setup) -> None:
        args = VllmArgs.model_validate(setup.stage.engine_args)
        backend = VllmBackend(setup, args)
        super().__init__(setup, backend.tokenizer, backend, backend.eos_ids)
        self.abilities = Abilities(prompts=PROMPTS | backend.media.kinds)

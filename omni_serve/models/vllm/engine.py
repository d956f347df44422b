"""A text engine whose source is vLLM."""

from omni_serve.engines.base import Abilities, Setup
from omni_serve.generation.text.engine import PROMPTS, TextEngine
from omni_serve.generation.vllm.backend import VllmBackend
from omni_serve.generation.vllm.launch import VllmArgs


class Vllm(TextEngine):
    Args = VllmArgs

    def __init__(self, setup: Setup) -> None:
        source = VllmBackend(setup, VllmArgs.model_validate(setup.stage.engine_args))
        super().__init__(setup, source.tokenizer, source, source.eos_ids)
        self.abilities = Abilities(prompts=PROMPTS | source.media.kinds)

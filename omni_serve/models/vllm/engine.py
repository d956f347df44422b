"""A text engine whose source is vLLM."""

from omni_serve.backends.decoding.text_engine import PROMPTS, TextEngine
from omni_serve.backends.vllm.launch import VllmArgs
from omni_serve.backends.vllm.source import VllmSource
from omni_serve.engines.base import Abilities, Setup


class Vllm(TextEngine):
    Args = VllmArgs

    def __init__(self, setup: Setup) -> None:
        source = VllmSource(setup, VllmArgs.model_validate(setup.stage.engine_args))
        super().__init__(setup, source.tokenizer, source, source.eos_ids)
        self.abilities = Abilities(prompts=PROMPTS | source.media.kinds)

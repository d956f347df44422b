"""The `vllm` engine: a text engine whose tokens come from vLLM.

vLLM only chooses the tokens. It differs from our own loop in these ways:

- A seed gives another reply than on `transformers`, and repeats it only as far as vLLM's rounding
  in different batches allows.
- vLLM cannot pause a request. For a slow reader it writes on, and the tokens wait in the stage.
- After a crash, a sampled reply goes on with other draws. One with a schema, tools, or a frequency
  or presence penalty is written again, and fails if its beginning differs.
- vLLM's processes are killed with the stage, which leaves a few empty socket and semaphore files
  in the temporary folder and in /dev/shm.
"""

from omni_serve.engines.base import Abilities, Setup
from omni_serve.generation.text.engine import PROMPT_KEYS, TextEngine
from omni_serve.generation.vllm.backend import VllmBackend
from omni_serve.generation.vllm.launch import VllmArgs


class Vllm(TextEngine):
    """A thinker for any model that vLLM serves. It takes whichever media the model takes."""

    Args = VllmArgs

    def __init__(self, setup: Setup) -> None:
        args = VllmArgs.model_validate(setup.stage.engine_args)
        backend = VllmBackend(setup, args)
        super().__init__(setup, backend.tokenizer, backend, backend.eos_ids)
        self.abilities = Abilities(prompts=PROMPT_KEYS | backend.media.kinds)

"""The `transformers` engine: any causal language or image-text model, with its chat template."""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from omni_serve.config.schema import Stage
from omni_serve.engines.base import Abilities, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.backend import Prepared, Sampled
from omni_serve.generation.loop import Loop
from omni_serve.generation.text.engine import PROMPTS, Loaded, TextEngine
from omni_serve.generation.torch.args import CacheArgs
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import as_ids, checkpoint_folder, load_tokenizer
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.query import Query

log = logging.getLogger("omni_serve")

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # CUDA, ROCm, and either under WSL


class CausalLMArgs(CacheArgs):
    hidden_states: list[int] = []
    """Layers to export: 0 is the embeddings, n the state after n layers, -1 the final state."""


class CausalLM(TextEngine):
    Args = CausalLMArgs
    dtypes = (*TextEngine.dtypes, "int8")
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
        self.args = CausalLMArgs.model_validate(setup.stage.engine_args)
        self.layers = self.args.hidden_states
        self._images: Any = None
        folder = checkpoint_folder(setup.stage.model or self.default_model)
        with hub.reading(folder):
            tokenizer, source, eos_ids = self._load_int8(setup, folder) or self._load(setup, folder)
        if self.args.cache_share and getattr(source, "pool", None) is None:
            log.warning("cache_share has no effect: only a packed torch model has a pool of slots")
        super().__init__(setup, tokenizer, source, eos_ids or as_ids(tokenizer.eos_token_id))

    def _load_int8(self, setup: Setup, folder: str) -> Loaded | None:
        """The fastest runner on a CPU, if the model suits it and no other dtype is asked for."""
        if setup.stage.dtype not in ("auto", "int8"):
            return None
        from omni_serve.generation.int8.runner import Int8Runner
        from omni_serve.kernels.llama import checkpoint

        try:
            if self.layers:
                raise checkpoint.Unsupported("it exports no hidden states")
            if not _on_cpu(setup.stage):
                raise checkpoint.Unsupported("it runs only with devices: cpu")
            model = checkpoint.Architecture.read(folder)
        except checkpoint.Unsupported as obstacle:
            if setup.stage.dtype == "int8":
                raise ConfigError(f"dtype int8 is not possible here: {obstacle}") from None
            return None
        if setup.stage.dtype == "auto" and model.weights > checkpoint.MAX_WEIGHTS:
            log.info("%s would be faster, and a little less exact, with dtype: int8", setup.name)
            return None
        tokenizer = checkpoint.read_tokenizer(folder, model.kind)
        runner = Int8Runner(model, folder, setup.threads)
        source = Loop(runner, setup.stage.max_batch_tokens)
        return tokenizer, source, as_ids(checkpoint.end_tokens(folder))

    def _load(self, setup: Setup, folder: str) -> Loaded:
        from omni_serve.generation.torch.backend import TorchLoop
        from omni_serve.generation.torch.placement import Placement, use_threads
        from omni_serve.generation.torch.runner import runner_for, sizing
        from omni_serve.models.causal_lm.vision.reader import model_class, reader_for
        from omni_serve.models.causal_lm.vision.runner import ImageRunner

        tokenizer = load_tokenizer(folder)
        use_threads(setup.threads)
        model = Placement.of(setup.stage).load(model_class(folder), folder)
        depth = model.config.get_text_config().num_hidden_layers
        if any(not -depth - 1 <= layer <= depth for layer in self.layers):
            raise ConfigError(f"engine_args.hidden_states: the model has only {depth} layers")
        eos_ids = as_ids(model.generation_config.eos_token_id)
        self._images = reader_for(model, folder, tokenizer, bool(self.layers))
        size = sizing(setup.stage, self.args.cache_share)
        runner: Any
        if self._images is None:
            runner = runner_for(model, size, self.layers)
        else:
            self.abilities = Abilities(prompts=PROMPTS | {"image"})
            runner = self._image_runner = ImageRunner(model, size)
        return tokenizer, TorchLoop(runner, setup.stage.max_batch_tokens), eos_ids

    def encode(self, query: Query) -> Prepared:
        if not (files := [part for part in query.media if part.type == "image"]):
            return super().encode(query)
        if not self.tokenizer.chat_template:
            raise InvalidRequest("the model has no chat template to place images", "messages")
        inputs = self._images.read(self.chat.render(query), files, self.source.room_after)
        return Prepared(query, inputs["input_ids"][0].tolist(), inputs)

    def begin(self, id: str, prepared: Prepared) -> None:
        if prepared.media is not None:
            self._image_runner.inputs[id] = prepared.media
        super().begin(id, prepared)

    def keeps_states(self, id: str) -> bool:
        return bool(self.layers) and "hidden_states" in self.jobs[id].wanted

    def more_fields(self, id: str, sampled: Sampled) -> Payload:
        if not sampled.states:
            return {}
        states = np.concatenate(sampled.states)
        # A resumed request has computed again what it had already sent.
        return {"hidden_states": states[-1:] if self.jobs[id].sent else states}


def _on_cpu(stage: Stage) -> bool:
    """Torch takes seconds to import, so it is asked only where it might find a GPU."""
    no_gpu = sys.platform == "linux" and not any(Path(driver).exists() for driver in _GPU_DRIVERS)
    if stage.devices == "cpu" or (stage.devices == "auto" and no_gpu):
        return True
    from omni_serve.generation.torch.placement import Placement

    return Placement.of(stage).devices[0].type == "cpu"

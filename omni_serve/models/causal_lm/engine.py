"""The `transformers` engine: any causal language or image-text model, with its chat template."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pydantic

from omni_serve.config.schema import Stage
from omni_serve.engines.base import Abilities, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation import loader
from omni_serve.generation.backend import PreparedPrompt, SampledToken
from omni_serve.generation.text.engine import PROMPT_KEYS, TextEngine
from omni_serve.generation.torch.args import CacheArgs, GraphArgs, PrefixCacheArgs
from omni_serve.kernels.int8.checks import UnsupportedModel
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import (
    as_ids,
    checkpoint_folder,
    load_text_tokenizer,
    load_tokenizer,
)
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.query import Query

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from omni_serve.models.causal_lm.vision.reader import ImageReader

_LoadedModel = tuple["PreTrainedTokenizerBase", loader.LanguageModel]


class CausalLMArgs(PrefixCacheArgs, CacheArgs, GraphArgs):
    hidden_states: list[int] = pydantic.Field(
        default=[],
        description="The layers whose states the stage exports: 0 is the embeddings, n the state "
        "after n layers, and -1 the final state.",
    )


class CausalLM(TextEngine):
    """A thinker from any checkpoint that transformers can load, in int8 where that is possible."""

    Args = CausalLMArgs
    dtypes = (*TextEngine.dtypes, "int8")
    default_model = "HuggingFaceTB/SmolLM2-135M-Instruct"

    @classmethod
    def declare(cls, stage: Stage) -> Mapping[str, Field]:
        """The output field `hidden_states` is `[positions, layers, width]`.

        The first chunk has the prompt's positions, and each later one that of the token before it.
        """
        if stage.engine_args.get("hidden_states"):
            return {**cls.outputs, "hidden_states": per_request()}
        return cls.outputs

    def __init__(self, setup: Setup) -> None:
        self.args = CausalLMArgs.model_validate(setup.stage.engine_args)
        self._image_reader: ImageReader | None = None
        name = setup.stage.model or self.default_model
        if setup.stage.dtype != "int8" and not loader.runs_on_cpu(setup.stage):
            _refuse_if_too_large(setup.stage, name)
        folder = checkpoint_folder(name)
        with hub.reading(folder):
            tokenizer, model = loader.choose_runner(
                setup,
                load_int8=partial(self._load_int8, setup, folder),
                load_torch=partial(self._load_torch, setup, folder),
            )
        loader.warn_of_unused_args(model.backend, self.args)
        eos_ids = model.eos_ids or as_ids(tokenizer.eos_token_id)
        super().__init__(setup, tokenizer, model.backend, eos_ids)

    def _load_int8(self, setup: Setup, folder: str) -> _LoadedModel:
        if self.args.hidden_states:
            raise UnsupportedModel("it exports no hidden states")
        model = loader.load_int8(setup, folder, self.args.prefix_cache_gib)
        return load_text_tokenizer(folder), model

    def _load_torch(self, setup: Setup, folder: str) -> _LoadedModel:
        from omni_serve.generation.torch.placement import Placement, use_threads
        from omni_serve.generation.torch.runner import TorchRunner, runner_for, sizing
        from omni_serve.models.causal_lm.vision.reader import model_class, reader_for
        from omni_serve.models.causal_lm.vision.runner import ImageRunner

        layers = self.args.hidden_states
        size = sizing(setup, self.args.cache_share)
        tokenizer = load_tokenizer(folder)
        use_threads(setup.threads)
        runner: TorchRunner | ImageRunner
        model = Placement.of(setup.stage).load(model_class(folder), folder)
        depth = model.config.get_text_config().num_hidden_layers
        if any(not -depth - 1 <= layer <= depth for layer in layers):
            raise ConfigError(f"engine_args.hidden_states: the model has only {depth} layers")
        self._image_reader = reader_for(model, folder, tokenizer, bool(layers))
        if self._image_reader is None:
            runner = runner_for(model, size, layers)
        else:
            self.abilities = Abilities(prompts=PROMPT_KEYS | {"image"})
            runner = self._image_runner = ImageRunner(model, size)
        runner.use_graphs(setup.stage, self.args.graphs)
        loop = loader.start_loop(setup, runner, self.args.prefix_cache_gib)
        return tokenizer, loader.LanguageModel(loop, as_ids(model.generation_config.eos_token_id))

    def encode(self, query: Query) -> PreparedPrompt:
        images = [part for part in query.media if part.type == "image"]
        if not images:
            return super().encode(query)
        if self._image_reader is None:
            raise InvalidRequest("the model takes no images", "messages")
        if not self.tokenizer.chat_template:
            raise InvalidRequest("the model has no chat template to place images", "messages")
        inputs = self._image_reader.read(self.chat.render(query), images, self.backend.room_after)
        return PreparedPrompt(query, inputs["input_ids"][0].tolist(), inputs)

    def begin(self, id: str, prepared: PreparedPrompt) -> None:
        if prepared.media is not None:
            self._image_runner.inputs[id] = prepared.media
        super().begin(id, prepared)

    def keeps_states(self, id: str) -> bool:
        return bool(self.args.hidden_states) and "hidden_states" in self.jobs[id].wanted

    def more_fields(self, id: str, sampled: SampledToken) -> Payload:
        if not sampled.states:
            return {}
        states = np.concatenate(sampled.states)
        if self.jobs[id].sent:
            # A resumed request has computed again what it had already sent.
            states = states[-1:]
        return {"hidden_states": states}


def _refuse_if_too_large(stage: Stage, name: str) -> None:
    """Compare the model's weights with the GPUs' memory, from its configuration alone."""
    import torch
    from transformers import AutoConfig

    from omni_serve.generation.torch.placement import Placement
    from omni_serve.models.causal_lm.vision.reader import model_class

    folder = str(hub.fetch(name, "config.json").parent)
    with hub.reading(folder):
        config = AutoConfig.from_pretrained(folder)
        if getattr(config, "quantization_config", None):
            return
        with torch.device("meta"):
            num_weights = model_class(folder).from_config(config).num_parameters()
    placement = Placement.of(stage)
    billions = placement.room_for_weights() / placement.dtype.itemsize / 1e9
    advice = (
        f"Choose a model of up to {billions:.1f} billion weights, give the stage several GPUs, as "
        'in devices: "0,1", or run a quantised checkpoint with --config vllm'
    )
    placement.refuse_if_too_large(name, num_weights, advice)

"""vLLM as Qwen3-Omni's thinker, with the outputs that the talker takes from our own thinker."""

import json
import os
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from omni_serve.backends import hub
from omni_serve.backends.checkpoint import checkpoint_folder
from omni_serve.backends.decoding.loop import Sampled
from omni_serve.backends.vllm import launch
from omni_serve.backends.vllm.engine import Model, Vllm
from omni_serve.engines.base import Abilities, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.models.qwen import vllm_states as states
from omni_serve.models.qwen.thinker import Qwen3Thinker, ThinkerArgs
from omni_serve.payload import Payload, codec
from omni_serve.payload.tensors import to_numpy

if TYPE_CHECKING:
    from omni_serve.models.qwen.media import Prompt

_TABLE = "thinker.model.embed_tokens.weight"


class Args(launch.VllmArgs, ThinkerArgs):
    model_config = launch.VllmArgs.model_config


class Embeddings(Model):
    """The talker reads text as rows of the thinker's embedding table, so that is all we load."""

    def __init__(self, model_config: Any, folder: str) -> None:
        from safetensors import safe_open

        super().__init__(model_config)
        index = Path(folder, "model.safetensors.index.json")
        with hub.reading(folder):
            files = json.loads(index.read_bytes())["weight_map"] if index.is_file() else {}
            with safe_open(Path(folder, files.get(_TABLE, "model.safetensors")), "pt") as file:
                self._table = file.get_tensor(_TABLE)
        self._dtype = model_config.dtype
        self.prompts: dict[str, Prompt] = {}
        self.exporting: set[str] = set()

    def embed(self, tokens: Sequence[int]) -> np.ndarray:
        return to_numpy(self._table[list(tokens)].to(self._dtype))

    def drop(self, id: str) -> None:
        self.prompts.pop(id, None)


class Thinker(Qwen3Thinker, Vllm):
    """Qwen3Thinker says what the talker gets, and Vllm where the tokens come from."""

    Args = Args

    def __init__(self, setup: Setup) -> None:
        launch.require_vllm()
        if setup.stage.model is None:
            raise ConfigError(f"{setup.name} needs a checkpoint: set `model`, or pass --model")
        self._folder = checkpoint_folder(setup.stage.model)
        with hub.reading(self._folder):
            found = json.loads(Path(self._folder, "config.json").read_bytes()).get("model_type")
        if found != self.model_type:
            raise ConfigError(
                f"{setup.stage.model} is a {found} model, and the engine {setup.stage.engine} "
                f"runs {self.model_type}. For other models the engine is vllm"
            )
        # The newer runner keeps its batch elsewhere than states.py looks.
        os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")
        self.args = Args.model_validate(setup.stage.engine_args)
        Vllm.__init__(self, setup)
        self.config = self.llm.model_config.hf_config
        self.thinker = self.runner  # type: ignore[assignment]
        self.eos_ids |= {self.config.im_end_token_id}
        self.abilities = Abilities(prompts=self.abilities.prompts | {"text"})
        self.prepare_to_speak()
        self._obstacle = states.obstacle(self.llm.vllm_config)
        if not self.config.enable_audio_output:
            self._obstacle = "the checkpoint has no talker"
        if self._obstacle is None:
            layers = self.config.talker_config.accept_hidden_layer
            self.streams.call(self.llm.collective_rpc("omni_serve_watch", args=(layers,)))

    def arguments(self, setup: Setup) -> dict[str, Any]:
        given = self.args.model_extra or {}
        for key in {"worker_extension_cls", "revision"} & given.keys():
            raise ConfigError(f"engine_args.{key} cannot be set for {setup.stage.engine}")
        return {**given, "worker_extension_cls": states.EXTENSION}

    def describe_model(self) -> Embeddings:
        return Embeddings(self.llm.model_config, self._folder)

    def processor_options(self) -> dict[str, Any]:
        """Pictures get the sizes that our own thinker gives them."""
        from transformers import Qwen2VLImageProcessorPil

        from omni_serve.models.qwen.media import FRAME_TOKENS

        with hub.reading(self._folder):
            processor = Qwen2VLImageProcessorPil.from_pretrained(self._folder)
        per_token = (processor.patch_size * processor.merge_size) ** 2

        def size(fewest: int, most: int) -> dict[str, int]:
            if self.args.max_picture_tokens is not None:
                most = min(most, self.args.max_picture_tokens * per_token)
            return {"shortest_edge": min(fewest, most), "longest_edge": most}

        image = size(processor.size["shortest_edge"], processor.size["longest_edge"])
        frame = size(*(count * per_token for count in FRAME_TOKENS))
        return {
            "images_kwargs": {"size": image},
            "videos_kwargs": {"size": frame, "fps": self.args.video_fps},
        }

    def encode(self, id: str, payload: Payload) -> list[int]:
        import torch

        from omni_serve.models.qwen.media import Item, Prompt

        prompt = self.thinker.prompts[id] = Prompt.of_text(Vllm.encode(self, id, payload))
        if id in self.prepared:
            if self._obstacle and self.speaks(id):
                raise InvalidRequest(
                    f"this server answers media in text only. To speak, {self._obstacle}",
                    "messages",
                )
            for places in self.prepared[id].input["mm_placeholders"].values():
                # The features stay in vLLM. An item only says which positions are media.
                prompt.items += [(at.offset, Item(torch.empty(at.length, 0))) for at in places]
        self._check_placeholders(prompt)
        return prompt.tokens

    def _check_placeholders(self, prompt: "Prompt") -> None:
        """A placeholder typed in the text would take a picture away from its markers."""
        config, tokens = self.config.thinker_config, prompt.tokens
        pads = config.image_token_id, config.audio_token_id, config.video_token_id
        if not np.array_equal(np.isin(tokens, pads), prompt.media_mask()):
            raise InvalidRequest(
                "the prompt's media placeholders do not match its media: put media in user turns, "
                "and keep the model's placeholder tokens out of the text",
                "messages",
            )

    def generate(
        self, id: str, request: dict[str, Any], params: Any
    ) -> AsyncGenerator[Sampled, None]:
        if id in self.prepared:
            request = states.mend_positions(request)
        # A resumed request has already sent its prompt's states.
        if not self.keeps_states(id) or self.jobs[id].sent:
            return super().generate(id, request, params)
        key = uuid.uuid4().hex
        params.extra_args = {states.KEY: key}
        params.skip_reading_prefix_cache = True
        tokens = super().generate(id, request, params)
        return self._with_states(tokens, key, self.thinker.prompts[id])

    async def _with_states(
        self, tokens: AsyncGenerator[Sampled, None], key: str, prompt: "Prompt"
    ) -> AsyncGenerator[Sampled, None]:
        async with aclosing(tokens):
            try:
                first = await anext(tokens)
            finally:  # also after an abort, or the worker would keep them for ever
                taken = await self.llm.collective_rpc("omni_serve_take", args=(key,))
            kept = codec.decode(taken[0])
            if not kept or not kept["seen"][prompt.media_mask()].all():
                raise RuntimeError("vLLM did not give the hidden states of all media positions")
            prompt.positions = kept["positions"]
            yield Sampled(first.token, [kept["states"][:, None]])
            async for token in tokens:
                yield token

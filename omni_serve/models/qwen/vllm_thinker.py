"""vLLM as Qwen3-Omni's thinker, with the outputs that the talker takes from our own thinker."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from omni_serve.engines.base import Abilities, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.backend import GenerationRequest, Prepared, Sampled
from omni_serve.generation.streams import Put
from omni_serve.generation.text.engine import PROMPTS, Loaded, TextEngine
from omni_serve.generation.vllm import launch
from omni_serve.generation.vllm.backend import VllmBackend
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import read_json
from omni_serve.models.qwen import vllm_states as states
from omni_serve.models.qwen.thinker import Qwen3Thinker, ThinkerArgs
from omni_serve.payload import Payload, codec
from omni_serve.payload.tensors import to_numpy
from omni_serve.types.query import Query

if TYPE_CHECKING:
    from omni_serve.models.qwen.media import Prompt

_TABLE = "thinker.model.embed_tokens.weight"


class Args(launch.VllmArgs, ThinkerArgs):
    model_config = launch.VllmArgs.model_config


class _StatesSource(VllmBackend):
    """The first token comes with what the worker kept of the prompt: see `omni_serve_take`."""

    async def generate(
        self, order: GenerationRequest, input: Mapping[str, Any], params: Any, put: Put
    ) -> None:
        # A resumed request has already sent its prompt's states.
        if not order.states or order.sent:
            return await super().generate(order, input, params, put)
        key, taken = uuid.uuid4().hex, False
        params.extra_args = {states.KEY: key}
        params.skip_reading_prefix_cache = True

        async def with_states(sampled: Sampled) -> None:
            nonlocal taken
            if not taken:
                sampled, taken = Sampled(sampled.token, [await self._take(key)]), True
            await put(sampled)

        try:
            await super().generate(order, input, params, with_states)
        finally:
            if not taken:  # After an abort, the worker would keep them for ever.
                await self._take(key)

    async def _take(self, key: str) -> Payload:
        return codec.decode((await self.llm.collective_rpc("omni_serve_take", args=(key,)))[0])


class Thinker(Qwen3Thinker):
    Args = Args
    source: VllmBackend

    def load(self, setup: Setup) -> Loaded:
        from omni_serve.models.qwen.parts import checked_folder

        launch.require_vllm()
        folder = checked_folder(setup, self.model_type)
        for key in {"worker_extension_cls", "revision"} & self.args.model_extra.keys():
            raise ConfigError(f"engine_args.{key} cannot be set for {setup.stage.engine}")
        # The newer runner keeps its batch elsewhere than vllm_states.py looks.
        os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")
        source = _StatesSource(setup, self.args, worker_extension_cls=states.EXTENSION)
        llm, table = source.llm, _embedding_table(folder)
        self.config = llm.model_config.hf_config
        self.embed = lambda tokens: to_numpy(table[list(tokens)].to(llm.model_config.dtype))
        self.abilities = Abilities(prompts=PROMPTS | source.media.kinds | {"text"})
        source.eos_ids.add(self.config.im_end_token_id)
        source.media.options = self._picture_sizes(folder)
        self._obstacle = states.obstacle(llm.vllm_config)
        if not self.config.enable_audio_output:
            self._obstacle = "the checkpoint has no talker"
        if self._obstacle is None:
            layers = self.config.talker_config.accept_hidden_layer
            source.streams.start(llm.collective_rpc("omni_serve_watch", args=(layers,))).result()
        return source.tokenizer, source, source.eos_ids

    def _picture_sizes(self, folder: str) -> dict[str, Any]:
        """Those that our own thinker gives them."""
        from transformers import Qwen2VLImageProcessorPil

        from omni_serve.models.qwen.media import picture_size

        with hub.reading(folder):
            processor = Qwen2VLImageProcessorPil.from_pretrained(folder)
        most, fps = self.args.max_picture_tokens, self.args.video_fps
        return {
            "images_kwargs": {"size": picture_size(processor, "image", most)},
            "videos_kwargs": {"size": picture_size(processor, "video", most), "fps": fps},
        }

    def encode(self, query: Query) -> Prepared:
        """The source has the encoders."""
        return TextEngine.encode(self, query)

    def place_media(self, id: str, prepared: Prepared) -> "Prompt":
        import torch

        from omni_serve.models.qwen.media import MISPLACED, EncodedMedia, Prompt

        tokens = prepared.tokens
        prompt, input = Prompt.of_text(tokens), self.source.inputs[id]
        if placeholders := input.get("mm_placeholders"):
            if self._obstacle and self.speaks(id):
                raise InvalidRequest(
                    f"this server answers media in text only. To speak, {self._obstacle}",
                    "messages",
                )
            for places in placeholders.values():
                # The features stay in vLLM. An item only says which positions are media.
                prompt.items += [
                    (at.offset, EncodedMedia(torch.empty(at.length, 0))) for at in places
                ]
            input |= states.mend_positions(input)
        # A placeholder among given token ids would take a picture away from its markers.
        config = self.config.thinker_config
        pads = config.image_token_id, config.audio_token_id, config.video_token_id
        if not np.array_equal(np.isin(tokens, pads), prompt.media_mask()):
            raise InvalidRequest(MISPLACED, "messages")
        return prompt

    def more_fields(self, id: str, sampled: Sampled) -> Payload:
        if sampled.states:
            (kept,), prompt = sampled.states, self.prompts[id]
            if not kept or not kept["seen"][prompt.media_mask()].all():
                raise RuntimeError("vLLM did not give the hidden states of all media positions")
            prompt.positions = kept["positions"]
            sampled = Sampled(sampled.token, [kept["states"][:, None]])
        return super().more_fields(id, sampled)


def _embedding_table(folder: str) -> Any:
    """The talker reads text as rows of the thinker's table, so that is all we load."""
    from safetensors import safe_open

    files = read_json(folder, "model.safetensors.index.json").get("weight_map", {})
    path = Path(folder, files.get(_TABLE, "model.safetensors"))
    with hub.reading(folder), safe_open(path, "pt") as file:
        return file.get_tensor(_TABLE)

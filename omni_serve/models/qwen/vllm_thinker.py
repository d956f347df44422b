"""vLLM as Qwen3-Omni's thinker, with the outputs that the talker takes from our own thinker."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from omni_serve.engines.base import Abilities, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.backend import GenerationRequest, PreparedPrompt, SampledToken
from omni_serve.generation.streams import Put
from omni_serve.generation.text.engine import PROMPT_KEYS, Loaded, TextEngine
from omni_serve.generation.vllm import launch
from omni_serve.generation.vllm.backend import VllmBackend
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import read_json
from omni_serve.models.qwen import vllm_states
from omni_serve.models.qwen.thinker import Qwen3Thinker, ThinkerArgs
from omni_serve.payload import Payload, codec
from omni_serve.payload.tensors import to_numpy
from omni_serve.types.query import Query

if TYPE_CHECKING:
    import torch
    from vllm import SamplingParams

    from omni_serve.models.qwen.media import MultimodalPrompt

_EMBEDDING_TABLE = "thinker.model.embed_tokens.weight"


class VllmThinkerArgs(launch.VllmArgs, ThinkerArgs):
    model_config = launch.VllmArgs.model_config


class _HiddenStatesBackend(VllmBackend):
    """A vLLM backend whose first token comes with the prompt's states, from `vllm_states.py`."""

    async def generate(
        self,
        request: GenerationRequest,
        prompt: Mapping[str, object],
        params: "SamplingParams",
        put: Put,
    ) -> None:
        # A resumed request has already sent its prompt's states.
        if not request.states or request.sent:
            await super().generate(request, prompt, params, put)
            return
        key = uuid.uuid4().hex
        params.extra_args = {vllm_states.KEY: key}
        # The model does not run over a cached prefix, which would then have no states.
        params.skip_reading_prefix_cache = True
        has_taken_states = False

        async def put_with_states(sampled: SampledToken) -> None:
            nonlocal has_taken_states
            if not has_taken_states:
                sampled = SampledToken(sampled.token, [await self._take_states(key)])
                has_taken_states = True
            await put(sampled)

        try:
            await super().generate(request, prompt, params, put_with_states)
        finally:
            if not has_taken_states:
                # After an abort, the worker would otherwise keep them for ever.
                await self._take_states(key)

    async def _take_states(self, key: str) -> Payload:
        results_by_rank = await self.llm.collective_rpc("omni_serve_take", args=(key,))
        return codec.decode(results_by_rank[0])


class VllmQwen3Thinker(Qwen3Thinker):
    """The `vllm.qwen3-omni` engine."""

    Args = VllmThinkerArgs
    backend: VllmBackend

    def load(self, setup: Setup) -> Loaded:
        from omni_serve.models.qwen.checkpoint import checked_folder

        launch.require_vllm()
        folder = checked_folder(setup, self.model_type)
        for key in ("worker_extension_cls", "revision"):
            if key in self.args.model_extra:
                raise ConfigError(f"engine_args.{key} cannot be set for {setup.stage.engine}")
        # vLLM's newer model runner keeps its batch somewhere that vllm_states.py does not look.
        os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")
        backend = _HiddenStatesBackend(setup, self.args, worker_extension_cls=vllm_states.EXTENSION)
        llm = backend.llm
        table = _load_embedding_table(folder)
        self.config = llm.model_config.hf_config
        self.embed = lambda tokens: to_numpy(table[list(tokens)].to(llm.model_config.dtype))
        self.abilities = Abilities(prompts=PROMPT_KEYS | backend.media.kinds | {"text"})
        backend.eos_ids.add(self.config.im_end_token_id)
        backend.media.options = self._processor_kwargs(folder)

        self._why_no_states = vllm_states.why_unavailable(llm.vllm_config)
        if not self.config.enable_audio_output:
            self._why_no_states = "the checkpoint has no talker"
        if self._why_no_states is None:
            layer = self.config.talker_config.accept_hidden_layer
            backend.streams.start(llm.collective_rpc("omni_serve_watch", args=(layer,))).result()
        return backend.tokenizer, backend, backend.eos_ids

    def _processor_kwargs(self, folder: str) -> dict[str, Any]:
        """Return arguments with which vLLM scales pictures as the torch thinker does."""
        from transformers import Qwen2VLImageProcessorPil

        from omni_serve.models.qwen.media import picture_size

        with hub.reading(folder):
            processor = Qwen2VLImageProcessorPil.from_pretrained(folder)
        image_size = picture_size(processor, "image", self.args.max_picture_tokens)
        frame_size = picture_size(processor, "video", self.args.max_picture_tokens)
        return {
            "images_kwargs": {"size": image_size},
            "videos_kwargs": {"size": frame_size, "fps": self.args.video_fps},
        }

    def encode(self, query: Query) -> PreparedPrompt:
        """Only tokenise the prompt, since vLLM runs the media encoders."""
        return TextEngine.encode(self, query)

    def place_media(self, id: str, prepared: PreparedPrompt) -> "MultimodalPrompt":
        import torch

        from omni_serve.models.qwen.media import MISPLACED, EncodedMedia, MultimodalPrompt

        prompt = MultimodalPrompt.of_text(prepared.tokens)
        vllm_input = self.backend.inputs[id]
        placeholders = vllm_input.get("mm_placeholders")
        if placeholders:
            if self._why_no_states and self.feeds_talker(id):
                raise InvalidRequest(
                    f"this server answers media in text only. To speak, {self._why_no_states}",
                    "messages",
                )
            for ranges in placeholders.values():
                for place in ranges:
                    # The features stay in vLLM. These items only mark the positions of the media.
                    prompt.items.append((place.offset, EncodedMedia(torch.empty(place.length, 0))))
            vllm_input.update(vllm_states.correct_media_positions(vllm_input))

        # A placeholder among a caller's token ids would take a picture away from its markers.
        config = self.config.thinker_config
        placeholder_ids = [config.image_token_id, config.audio_token_id, config.video_token_id]
        if not np.array_equal(np.isin(prepared.tokens, placeholder_ids), prompt.media_mask()):
            raise InvalidRequest(MISPLACED, "messages")
        return prompt

    def more_fields(self, id: str, sampled: SampledToken) -> Payload:
        if sampled.states:
            (recorded,) = sampled.states
            prompt = self.prompts[id]
            if not recorded or not recorded["seen"][prompt.media_mask()].all():
                raise RuntimeError("vLLM did not give the hidden states of all media positions")
            prompt.positions = recorded["positions"]
            sampled = SampledToken(sampled.token, [recorded["states"][:, None]])
        return super().more_fields(id, sampled)


def _load_embedding_table(folder: str) -> "torch.Tensor":
    """Load the one weight that this process needs: the talker reads text as rows of this table."""
    from safetensors import safe_open

    weight_map = read_json(folder, "model.safetensors.index.json").get("weight_map", {})
    path = Path(folder, weight_map.get(_EMBEDDING_TABLE, "model.safetensors"))
    with hub.reading(folder), safe_open(path, "pt") as file:
        return file.get_tensor(_EMBEDDING_TABLE)

"""A prompt's files, decoded by us and prepared for the model by vLLM."""

import asyncio
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from omni_serve.audio.decode import decode_audio
from omni_serve.errors import InvalidRequest
from omni_serve.generation.vllm.launch import VllmArgs
from omni_serve.loading import pictures
from omni_serve.types.query import ContentPart

_AUDIO_RATE = 16_000
_FRAME_SIDE = 1280
"""Frames are held all at once, and no model looks at one more closely than this."""


class Media:
    def __init__(self, llm: Any, args: VllmArgs, max_seconds: float) -> None:
        from vllm.multimodal import MULTIMODAL_REGISTRY as registry

        self._llm, self._args, self._max_seconds = llm, args, max_seconds
        self.options: dict[str, Any] = {}
        """For the model's transformers processor, on top of `mm_processor_kwargs`."""
        limits: Mapping[str, int] = {}
        if registry.supports_multimodal_inputs(llm.model_config):
            limits = registry.get_processing_info(llm.model_config).allowed_mm_limits
        self.kinds = frozenset(kind for kind in ("image", "audio", "video") if limits.get(kind))

    async def prepare(self, tokens: list[int], parts: Sequence[ContentPart]) -> dict[str, Any]:
        """vLLM's input for `tokens`, which has one placeholder for each of the `parts`."""
        from vllm.exceptions import VLLMClientError

        data: dict[str, list[Any]] = {}
        for part in parts:
            data.setdefault(part.type, []).append(await asyncio.to_thread(self._decode, part))
        # Processors consume their nested options.
        options = deepcopy(self.options)
        if rates := {part.fps or self._args.video_fps for part in parts if part.type == "video"}:
            if len(rates) > 1:
                raise InvalidRequest("with vLLM, a prompt's videos share one fps", "messages")
            options.get("videos_kwargs", options)["fps"] = rates.pop()
        prompt = {
            "prompt_token_ids": tokens,
            "multi_modal_data": data,
            "mm_processor_kwargs": options,
        }
        try:
            (prepared,) = await self._llm.renderer.render_cmpl_async([prompt])
        except (VLLMClientError, ValueError) as error:
            raise InvalidRequest(f"vLLM refuses this prompt: {error}", "messages") from error
        return prepared

    def _decode(self, part: ContentPart) -> Any:
        if part.type == "image":
            return pictures.decode_image(part.data, part.max_pixels)
        if part.type == "audio":
            samples = decode_audio(part.data, _AUDIO_RATE, self._max_seconds)
            # A shorter clip would give an encoder no position at all.
            return np.pad(samples, (0, max(0, _AUDIO_RATE // 10 - len(samples)))), _AUDIO_RATE
        return self._decode_video(part)

    def _decode_video(self, part: ContentPart) -> tuple[np.ndarray, dict[str, Any]]:
        fps, most = part.fps or self._args.video_fps, self._args.max_video_frames
        frames: list[np.ndarray] = []
        for frame in pictures.decode_video(part.data, fps, self._max_seconds, part.max_pixels):
            if len(frames) == most:
                raise InvalidRequest(
                    f"the video is longer than {most / fps:g} seconds "
                    "(engine_args.max_video_frames / video_fps)",
                    "messages",
                )
            frame.thumbnail((_FRAME_SIDE, _FRAME_SIDE))
            frames.append(np.asarray(frame))
        # Models read frames in pairs.
        frames += frames[-1:] * (len(frames) % 2)
        return np.stack(frames), {
            "fps": fps,
            "duration": len(frames) / fps,
            "total_num_frames": len(frames),
            "frames_indices": list(range(len(frames))),
            "do_sample_frames": False,
        }

"""Decodes a prompt's media files, and has vLLM turn them into the model's inputs."""

import asyncio
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np

from omni_serve.audio.decode import decode_audio
from omni_serve.errors import InvalidRequest
from omni_serve.generation.vllm.launch import VllmArgs
from omni_serve.loading import pictures
from omni_serve.types.query import ContentPart

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

_AUDIO_RATE = 16_000

_MAX_FRAME_SIDE = 1280
"""A video's frames are all in memory at once, and no model looks at one more closely than this."""


class VllmMediaProcessor:
    """Prepares multimodal prompts for one AsyncLLM."""

    def __init__(self, llm: "AsyncLLM", args: VllmArgs, max_seconds: float) -> None:
        from vllm.multimodal import MULTIMODAL_REGISTRY

        self._llm = llm
        self._args = args
        self._max_seconds = max_seconds
        self.options: dict[str, Any] = {}
        """Arguments for the model's transformers processor, on top of `mm_processor_kwargs`."""
        limits: Mapping[str, int] = {}
        if MULTIMODAL_REGISTRY.supports_multimodal_inputs(llm.model_config):
            limits = MULTIMODAL_REGISTRY.get_processing_info(llm.model_config).allowed_mm_limits
        self.kinds = frozenset(kind for kind in ("image", "audio", "video") if limits.get(kind))
        """The kinds of media that the model takes."""

    async def prepare(self, tokens: list[int], parts: Sequence[ContentPart]) -> dict[str, Any]:
        """Return vLLM's input for `tokens`, which has one placeholder for each of the `parts`."""
        from vllm.exceptions import VLLMClientError

        processor_kwargs = self._processor_kwargs(parts)
        data: dict[str, list[object]] = {}
        for part in parts:
            decoded = await asyncio.to_thread(self._decode, part)
            data.setdefault(part.type, []).append(decoded)
        prompt = {
            "prompt_token_ids": tokens,
            "multi_modal_data": data,
            "mm_processor_kwargs": processor_kwargs,
        }
        try:
            (prepared,) = await self._llm.renderer.render_cmpl_async([prompt])
        except (VLLMClientError, ValueError) as error:
            raise InvalidRequest(f"vLLM refuses this prompt: {error}", "messages") from error
        return prepared

    def _processor_kwargs(self, parts: Sequence[ContentPart]) -> dict[str, Any]:
        # Processors remove the nested options that they use, so each call needs its own copy.
        kwargs = deepcopy(self.options)
        rates = {part.fps or self._args.video_fps for part in parts if part.type == "video"}
        if len(rates) > 1:
            raise InvalidRequest("with vLLM, a prompt's videos share one fps", "messages")
        if rates:
            video_kwargs = kwargs.get("videos_kwargs", kwargs)
            video_kwargs["fps"] = rates.pop()
        return kwargs

    def _decode(self, part: ContentPart) -> object:
        """Return one file in the form that vLLM's `multi_modal_data` takes for its kind."""
        if part.type == "image":
            return pictures.decode_image(part.data, part.max_pixels)
        if part.type == "video":
            return self._decode_video(part)
        samples = decode_audio(part.data, _AUDIO_RATE, self._max_seconds)
        # A clip shorter than 0.1 s would give an encoder no position at all.
        num_missing = max(0, _AUDIO_RATE // 10 - len(samples))
        return np.pad(samples, (0, num_missing)), _AUDIO_RATE

    def _decode_video(self, part: ContentPart) -> tuple[np.ndarray, dict[str, Any]]:
        fps = part.fps or self._args.video_fps
        max_frames = self._args.max_video_frames
        frames: list[np.ndarray] = []
        for frame in pictures.decode_video(part.data, fps, self._max_seconds, part.max_pixels):
            if len(frames) == max_frames:
                raise InvalidRequest(
                    f"the video is longer than {max_frames / fps:g} seconds "
                    "(engine_args.max_video_frames / video_fps)",
                    "messages",
                )
            frame.thumbnail((_MAX_FRAME_SIDE, _MAX_FRAME_SIDE))
            frames.append(np.asarray(frame))
        if len(frames) % 2:
            frames.append(frames[-1])  # Models read frames in pairs.
        metadata = {
            "fps": fps,
            "duration": len(frames) / fps,
            "total_num_frames": len(frames),
            "frames_indices": list(range(len(frames))),
            "do_sample_frames": False,
        }
        return np.stack(frames), metadata

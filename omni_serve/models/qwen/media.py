"""Runs a prompt's images, audio and video through the thinker's encoders, and places the results.

transformers' own processor is not used, because it needs torchvision even for text.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from omni_serve.audio.decode import decode_audio
from omni_serve.errors import InvalidRequest
from omni_serve.loading import pictures
from omni_serve.types.query import ContentPart

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedModel, Qwen2VLImageProcessorPil, WhisperFeatureExtractor

_MAX_PATCHES_PER_PASS = 8192
"""A longer video goes through the vision encoder in several passes."""

# Qwen's processors scale each frame of a video into this range of tokens.
_MIN_FRAME_TOKENS = 128
_MAX_FRAME_TOKENS = 768

MISPLACED = "the prompt's media placeholders do not match its media: put media in user turns"


def picture_size(
    processor: "Qwen2VLImageProcessorPil", kind: str, max_tokens: int | None
) -> dict[str, int]:
    """Return the image processor's `size`: the fewest and most pixels of an image or a frame."""
    pixels_per_token = (processor.patch_size * processor.merge_size) ** 2
    if kind == "video":
        min_pixels = _MIN_FRAME_TOKENS * pixels_per_token
        max_pixels = _MAX_FRAME_TOKENS * pixels_per_token
    else:
        min_pixels = processor.size["shortest_edge"]
        max_pixels = processor.size["longest_edge"]
    if max_tokens is not None:
        max_pixels = min(max_pixels, max_tokens * pixels_per_token)
    return {"shortest_edge": min(min_pixels, max_pixels), "longest_edge": max_pixels}


@dataclass
class EncodedMedia:
    """One image, audio clip or video, as the embeddings that take its place in the prompt."""

    embeds: torch.Tensor
    deepstack: Sequence[torch.Tensor] = ()
    """The features that Qwen3-Omni adds at a picture's positions after each of its first layers."""
    size: list[int] | int = 0
    """A picture's grid of patches (time, rows, columns), or a clip's number of mel frames."""


@dataclass
class MultimodalPrompt:
    """A prompt's tokens, with the embeddings of its media and its three-axis position ids."""

    tokens: list[int]
    positions: np.ndarray
    """The time, row and column of each token, with the shape `[3, tokens]`."""
    items: list[tuple[int, EncodedMedia]] = field(default_factory=list)
    """The media, each with the index of its first token."""

    @classmethod
    def of_text(cls, tokens: list[int]) -> "MultimodalPrompt":
        """Return a prompt without media, in which all three axes count the tokens."""
        return cls(tokens, np.tile(np.arange(len(tokens), dtype=np.float32), (3, 1)))

    def media_mask(self) -> np.ndarray:
        """Return, for each token, whether its position holds media."""
        mask = np.zeros(len(self.tokens), bool)
        for start, item in self.items:
            mask[start : start + len(item.embeds)] = True
        return mask


@dataclass
class MediaEncoders:
    """The thinker's audio and vision encoders, with the stage's settings for them."""

    thinker: "PreTrainedModel"
    folder: str
    fps: float
    max_picture_tokens: int | None
    max_seconds: float
    fixed_audio_length: bool
    """Whether the model's audio features are computed on a clip padded to a fixed length."""
    check_length: Callable[[int], int]
    """Raises InvalidRequest if a prompt of this many tokens is too long for the model."""

    @torch.inference_mode()
    def prompt(self, tokens: list[int], parts: Sequence[ContentPart]) -> MultimodalPrompt:
        """Encode the media `parts`, and repeat each one's placeholder for all of its positions."""
        config = self.thinker.config
        placeholder_kinds = {
            config.image_token_id: "image",
            config.audio_token_id: "audio",
            config.video_token_id: "video",
        }
        kinds_in_prompt = [placeholder_kinds[id] for id in tokens if id in placeholder_kinds]
        num_start_markers = tokens.count(config.vision_start_token_id)
        num_start_markers += tokens.count(config.audio_start_token_id)
        if kinds_in_prompt != [part.type for part in parts]:
            raise InvalidRequest(MISPLACED, "messages")
        if parts and num_start_markers != len(parts):
            raise InvalidRequest(MISPLACED, "messages")

        expanded: list[int] = []
        items: list[tuple[int, EncodedMedia]] = []
        remaining_parts = iter(parts)
        for token in tokens:
            if token not in placeholder_kinds:
                expanded.append(token)
                continue
            item = self._encode(next(remaining_parts), len(expanded))
            items.append((len(expanded), item))
            expanded += [token] * len(item.embeds)
            self.check_length(len(expanded))
        positions = self._position_ids(expanded, parts, [item for _, item in items])
        return MultimodalPrompt(expanded, positions, items)

    def _position_ids(
        self, tokens: list[int], parts: Sequence[ContentPart], items: Sequence[EncodedMedia]
    ) -> np.ndarray:
        if all(part.type == "audio" for part in parts):
            return MultimodalPrompt.of_text(tokens).positions

        def sizes_of(kind: str) -> torch.Tensor | None:
            pairs = zip(parts, items, strict=True)
            sizes = [item.size for part, item in pairs if part.type == kind]
            if not sizes:
                return None
            return torch.tensor(sizes)

        frames_per_patch = self.thinker.config.vision_config.temporal_patch_size
        seconds_per_patch = [
            frames_per_patch / (part.fps or self.fps) for part in parts if part.type == "video"
        ]
        input_ids = torch.tensor([tokens])
        positions, _ = self.thinker.get_rope_index(
            input_ids,
            image_grid_thw=sizes_of("image"),
            video_grid_thw=sizes_of("video"),
            attention_mask=torch.ones_like(input_ids),
            use_audio_in_video=False,
            audio_seqlens=sizes_of("audio"),
            second_per_grids=torch.tensor(seconds_per_patch),
        )
        return positions[:, 0].float().numpy()

    def _encode(self, part: ContentPart, num_tokens_before: int) -> EncodedMedia:
        if part.type == "audio":
            return self._encode_audio(part.data)
        pictures.require_pillow()
        frames: Iterable[Image]
        if part.type == "image":
            frames = [pictures.decode_image(part.data, part.max_pixels)]
        else:
            fps = part.fps or self.fps
            frames = pictures.decode_video(part.data, fps, self.max_seconds, part.max_pixels)
        return self._encode_frames(frames, part.type, num_tokens_before)

    def _encode_audio(self, data: bytes) -> EncodedMedia:
        extractor = self._feature_extractor
        rate = extractor.sampling_rate
        samples = decode_audio(data, rate, self.max_seconds)
        padding = "longest"
        if self.fixed_audio_length:
            padding = "max_length"
            if len(samples) > extractor.n_samples:
                raise InvalidRequest(
                    f"the model hears at most {extractor.n_samples // rate} seconds in one clip",
                    "messages",
                )
        # A clip shorter than 0.1 s would give the encoder no position at all.
        samples = np.pad(samples, (0, max(0, rate // 10 - len(samples))))
        features = extractor(
            samples,
            sampling_rate=rate,
            padding=padding,
            truncation=False,
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self.thinker.device)
        mel = features["input_features"].to(self.thinker.dtype)
        mask = features["attention_mask"]
        output = self.thinker.get_audio_features(mel, mask, return_dict=True)
        return EncodedMedia(output.last_hidden_state, size=int(mask.sum()))

    def _encode_frames(
        self, frames: Iterable["Image"], kind: str, num_tokens_before: int
    ) -> EncodedMedia:
        processor = self._image_processor
        frames_per_patch = processor.temporal_patch_size
        patches_per_token = frames_per_patch * processor.merge_size**2
        size = picture_size(processor, kind, self.max_picture_tokens)

        frame_patches = []
        for frame in frames:
            processed = processor(frame, size=size, return_tensors="pt")
            # The processor repeats a still picture to fill a patch in time. Keep one copy.
            repeated = processed["pixel_values"].unflatten(1, (3, frames_per_patch, -1))
            frame_patches.append(repeated[:, :, 0].clone())
            # Refuse a video that is too long before all of it has been decoded.
            num_tokens = len(frame_patches) * len(repeated) // patches_per_token
            self.check_length(num_tokens_before + num_tokens)
        while len(frame_patches) % frames_per_patch:
            frame_patches.append(frame_patches[-1])

        # The shape becomes [time, patches, channels, frames in a patch, pixels].
        pixels = torch.stack(frame_patches).unflatten(0, (-1, frames_per_patch))
        pixels = pixels.permute(0, 2, 3, 1, 4)
        _, rows, columns = processed["image_grid_thw"][0].tolist()
        embeds, *deepstack = self._run_vision_encoder(pixels, rows, columns)
        return EncodedMedia(embeds, deepstack, size=[len(pixels), rows, columns])

    def _run_vision_encoder(
        self, pixels: torch.Tensor, rows: int, columns: int
    ) -> list[torch.Tensor]:
        """Return the embeddings, followed by any deepstack features."""
        # Later versions of transformers keep the encoders one level down.
        visual: Any = getattr(self.thinker.model, "visual", None) or self.thinker.visual
        # The encoder looks at each step in time alone, so a long video need not fit at once.
        steps_per_pass = max(1, _MAX_PATCHES_PER_PASS // pixels.shape[1])
        passes = []
        for piece in pixels.split(steps_per_pass):
            patches = piece.flatten(2).flatten(0, 1).to(visual.device, visual.dtype)
            grid = torch.tensor([[len(piece), rows, columns]], device=visual.device)
            output = visual(patches, grid_thw=grid)
            deepstack = output.get("deepstack_features") or ()
            passes.append([output.pooler_output, *deepstack])
        return [torch.cat(pieces) for pieces in zip(*passes, strict=True)]

    @cached_property
    def _feature_extractor(self) -> "WhisperFeatureExtractor":
        from transformers import WhisperFeatureExtractor

        return WhisperFeatureExtractor.from_pretrained(self.folder)

    @cached_property
    def _image_processor(self) -> "Qwen2VLImageProcessorPil":
        from transformers import Qwen2VLImageProcessorPil

        return Qwen2VLImageProcessorPil.from_pretrained(self.folder)

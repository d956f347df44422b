"""A prompt's images, audio and video, through the thinker's encoders and into their positions.

transformers' own processor is not used, because it needs torchvision even for text.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from omni_serve.audio.decode import decode_audio
from omni_serve.errors import InvalidRequest
from omni_serve.loading import pictures
from omni_serve.types.query import ContentPart

_MOST_PATCHES = 8192
"""Of a video, in one pass of the encoder."""
_FRAME_TOKENS = 128, 768
"""The range that Qwen's processors scale a video's frames to."""
MISPLACED = "the prompt's media placeholders do not match its media: put media in user turns"


def picture_size(processor: Any, kind: str, max_tokens: int | None) -> dict[str, int]:
    """The fewest and most pixels of an image or of a video's frame, as the processor takes them."""
    per_token = (processor.patch_size * processor.merge_size) ** 2
    fewest, most = processor.size["shortest_edge"], processor.size["longest_edge"]
    if kind == "video":
        fewest, most = (count * per_token for count in _FRAME_TOKENS)
    if max_tokens is not None:
        most = min(most, max_tokens * per_token)
    return {"shortest_edge": min(fewest, most), "longest_edge": most}


@dataclass
class Item:
    """One image, clip or video, encoded."""

    embeds: torch.Tensor
    deepstack: Sequence[torch.Tensor] = ()
    """What Qwen3-Omni adds at a picture's positions after each of its first layers."""
    size: Any = None
    """A picture's grid of patches, or a clip's number of mel frames."""


@dataclass
class Prompt:
    tokens: list[int]
    positions: np.ndarray
    """`[3, tokens]`: time, row and column."""
    items: list[tuple[int, Item]] = field(default_factory=list)
    """Each with the index of its first token."""

    @classmethod
    def of_text(cls, tokens: list[int]) -> "Prompt":
        return cls(tokens, np.tile(np.arange(len(tokens), dtype=np.float32), (3, 1)))

    def media_mask(self) -> np.ndarray:
        mask = np.zeros(len(self.tokens), bool)
        for start, item in self.items:
            mask[start : start + len(item.embeds)] = True
        return mask


@dataclass
class Encoders:
    thinker: Any
    folder: str
    fps: float
    max_picture_tokens: int | None
    max_seconds: float
    fixed_audio_length: bool
    """Whether the model's audio features are computed on a clip padded to a fixed length."""
    check_length: Callable[[int], int]

    @torch.inference_mode()
    def prompt(self, tokens: list[int], parts: Sequence[ContentPart]) -> Prompt:
        """`tokens` has one placeholder for each of the media `parts`."""
        config = self.thinker.config
        kinds = {getattr(config, f"{kind}_token_id"): kind for kind in ("image", "audio", "video")}
        opened = tokens.count(config.vision_start_token_id) + tokens.count(
            config.audio_start_token_id
        )
        found = [kinds[token] for token in tokens if token in kinds]
        if found != [part.type for part in parts] or (parts and opened != len(parts)):
            raise InvalidRequest(MISPLACED, "messages")
        expanded: list[int] = []
        items: list[tuple[int, Item]] = []
        sizes: dict[str, list[Any]] = {kind: [] for kind in kinds.values()}
        for token in tokens:
            if token not in kinds:
                expanded.append(token)
                continue
            item = self._encode(parts[len(items)], len(expanded))
            items.append((len(expanded), item))
            sizes[kinds[token]].append(item.size)
            expanded += [token] * len(item.embeds)
            self.check_length(len(expanded))
        if not sizes["image"] and not sizes["video"]:
            return Prompt(expanded, Prompt.of_text(expanded).positions, items)
        ids = torch.tensor([expanded])
        images, clips, videos = (torch.tensor(own) if own else None for own in sizes.values())
        depth = config.vision_config.temporal_patch_size
        seconds = [depth / (part.fps or self.fps) for part in parts if part.type == "video"]
        positions, _ = self.thinker.get_rope_index(
            ids,
            images,
            videos,
            torch.ones_like(ids),
            False,
            clips,
            torch.tensor(seconds),
        )
        return Prompt(expanded, positions[:, 0].float().numpy(), items)

    def _encode(self, part: ContentPart, before: int) -> Item:
        kind, data = part.type, part.data
        if kind == "audio":
            return self._hear(data)
        pictures.require_pillow()
        if kind == "image":
            return self._see([pictures.decode_image(data, part.max_pixels)], kind, before)
        fps = part.fps or self.fps
        frames = pictures.decode_video(data, fps, self.max_seconds, part.max_pixels)
        return self._see(frames, kind, before)

    def _hear(self, data: bytes) -> Item:
        extractor = self._feature_extractor
        rate = extractor.sampling_rate
        samples = decode_audio(data, rate, self.max_seconds)
        if self.fixed_audio_length and len(samples) > extractor.n_samples:
            raise InvalidRequest(
                f"the model hears at most {extractor.n_samples // rate} seconds in one clip",
                "messages",
            )
        # A shorter clip would give the encoder no position at all.
        samples = np.pad(samples, (0, max(0, rate // 10 - len(samples))))
        features = extractor(
            samples,
            sampling_rate=rate,
            padding="max_length" if self.fixed_audio_length else True,
            truncation=False,
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self.thinker.device)
        mask = features["attention_mask"]
        heard = self.thinker.get_audio_features(
            features["input_features"].to(self.thinker.dtype), mask, return_dict=True
        )
        return Item(heard.last_hidden_state, size=int(mask.sum()))

    def _see(self, frames: Iterable[Any], kind: str, before: int) -> Item:
        processor = self._image_processor
        depth, merged = processor.temporal_patch_size, processor.merge_size**2
        size = picture_size(processor, kind, self.max_picture_tokens)

        patches = []
        for frame in frames:
            seen = processor(frame, size=size, return_tensors="pt")
            # The processor repeats a still picture to fill a patch's depth in time.
            patches.append(seen["pixel_values"].unflatten(1, (3, depth, -1))[:, :, 0].clone())
            self.check_length(before + len(patches) * len(patches[0]) // (depth * merged))
        patches += patches[-1:] * (-len(patches) % depth)
        pixels = torch.stack(patches).unflatten(0, (-1, depth)).permute(0, 2, 3, 1, 4)
        grid = [len(pixels), *seen["image_grid_thw"][0, 1:].tolist()]

        # Later versions of transformers keep the encoders one level down.
        visual = getattr(self.thinker.model, "visual", None) or self.thinker.visual
        features = []
        # The encoder looks at each pair of frames alone, so a long video need not fit at once.
        for piece in pixels.split(max(1, _MOST_PATCHES // pixels.shape[1])):
            output = visual(
                piece.flatten(2).flatten(0, 1).to(visual.device, visual.dtype),
                grid_thw=torch.tensor([[len(piece), *grid[1:]]], device=visual.device),
            )
            features.append([output.pooler_output, *(output.get("deepstack_features") or ())])
        embeds, *deepstack = map(torch.cat, zip(*features, strict=True))
        return Item(embeds, deepstack, grid)

    @cached_property
    def _feature_extractor(self) -> Any:
        from transformers import WhisperFeatureExtractor

        return WhisperFeatureExtractor.from_pretrained(self.folder)

    @cached_property
    def _image_processor(self) -> Any:
        from transformers import Qwen2VLImageProcessorPil

        return Qwen2VLImageProcessorPil.from_pretrained(self.folder)

"""Turns a prompt with images into the inputs of an image-text model."""

import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from omni_serve.errors import InvalidRequest
from omni_serve.loading import pictures
from omni_serve.loading.checkpoint import read_json
from omni_serve.types.query import ContentPart

log = logging.getLogger("omni_serve")


def model_class(folder: str) -> Any:
    """The class that loads the checkpoint with its vision encoder, if it has one."""
    config = transformers.AutoConfig.from_pretrained(folder)
    sees = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if sees and not config.is_encoder_decoder and getattr(config, "vision_config", None):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def reader_for(model: Any, folder: str, tokenizer: Any, exports: bool) -> "Reader | None":
    """None if the model takes only text here. `exports`: the stage hands on hidden states."""
    if not getattr(model.config, "vision_config", None):
        return None
    text = model.config.get_text_config()
    if exports:
        obstacle = "the stage exports hidden states"
    elif getattr(text, "cross_attention_layers", None) or getattr(text, "num_kv_shared_layers", 0):
        obstacle = "its layers do not each have keys and values of their own"
    else:
        try:
            pictures.require_pillow()
            return Reader(load_processor(folder, model.config, tokenizer))
        except (ImportError, OSError, ValueError, KeyError) as error:
            obstacle = " ".join(str(error).split())
    log.warning("%s takes no images here: %s", type(model).__name__, obstacle)
    return None


def load_processor(folder: str, config: Any, tokenizer: Any) -> Any:
    """The model's processor with only its parts for text and images.

    AutoProcessor also loads the part for video, which needs torchvision.
    """
    whole = transformers.PROCESSOR_MAPPING[type(config)]

    def check(self: Any, name: str, part: Any) -> Any:
        return None if part is None else whole.check_argument_for_proper_class(self, name, part)

    partial = type(whole.__name__, (whole,), {"check_argument_for_proper_class": check})
    takes = inspect.signature(whole.__init__).parameters
    settings = {k: v for k, v in read_json(folder, "processor_config.json").items() if k in takes}
    parts = dict.fromkeys(whole.get_attributes()) | {
        "tokenizer": tokenizer,
        "image_processor": transformers.AutoImageProcessor.from_pretrained(folder, backend="pil"),
    }
    return partial(**settings | parts)


class Reader:
    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def read(
        self, text: str, files: Sequence[ContentPart], check_length: Callable[[int], int]
    ) -> Any:
        """`text` is the rendered prompt, with a placeholder for each of the `files`."""
        placeholder = getattr(self._processor, "image_token", None)
        if placeholder is not None and text.count(str(placeholder)) != len(files):
            raise InvalidRequest(
                "the prompt's image placeholders do not match its images: put images in user turns",
                "messages",
            )
        if len(files) > 1:
            # Small files can be huge pictures, so count their tokens before holding them all.
            tokens = 0
            for file in files if placeholder is not None else ():
                tokens += self._process(str(placeholder), [file])["input_ids"].shape[1]
                check_length(tokens)
        return self._process(text, files)

    def _process(self, text: str, files: Sequence[ContentPart]) -> Any:
        images = [pictures.decode_image(file.data, file.max_pixels) for file in files]
        try:
            # The template has written the special tokens. Padding would be a setting of the
            # tokenizer, which other threads are using.
            return self._processor(
                text=[text],
                images=[images],
                add_special_tokens=False,
                padding=False,
                return_tensors="pt",
            )
        except ValueError as error:
            raise InvalidRequest(f"the model refuses these images: {error}", "messages") from error

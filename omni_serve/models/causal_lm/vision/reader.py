"""Turns a prompt with images into the inputs of an image-text model."""

import inspect
import logging
from collections.abc import Callable, Sequence

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from omni_serve.errors import InvalidRequest
from omni_serve.loading import pictures
from omni_serve.loading.checkpoint import read_json
from omni_serve.types.query import ContentPart

log = logging.getLogger("omni_serve")


def model_class(folder: str) -> type[transformers.AutoModel]:
    """Return the auto class that loads the checkpoint, with its vision encoder if it has one."""
    config = transformers.AutoConfig.from_pretrained(folder)
    takes_images = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if takes_images and not config.is_encoder_decoder and getattr(config, "vision_config", None):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def reader_for(
    model: transformers.PreTrainedModel,
    folder: str,
    tokenizer: transformers.PreTrainedTokenizerFast,
    exports_states: bool,
) -> "ImageReader | None":
    """Return a reader for the model's images, or None if the stage can take only text."""
    if not getattr(model.config, "vision_config", None):
        return None
    text_config = model.config.get_text_config()
    has_cross_attention = getattr(text_config, "cross_attention_layers", None)
    shares_kv = getattr(text_config, "num_kv_shared_layers", 0)
    if exports_states:
        reason = "the stage exports hidden states"
    elif has_cross_attention or shares_kv:
        reason = "its layers do not each have keys and values of their own"
    else:
        try:
            pictures.require_pillow()
            return ImageReader(load_processor(folder, model.config, tokenizer))
        except (ImportError, OSError, ValueError, KeyError) as error:
            reason = " ".join(str(error).split())
    log.warning("%s takes no images here: %s", type(model).__name__, reason)
    return None


def load_processor(
    folder: str,
    config: transformers.PretrainedConfig,
    tokenizer: transformers.PreTrainedTokenizerFast,
) -> transformers.ProcessorMixin:
    """Load the model's processor with only its parts for text and images.

    AutoProcessor would also load the part for video, which needs torchvision.
    """
    processor_class = transformers.PROCESSOR_MAPPING[type(config)]

    def check_unless_missing(self: transformers.ProcessorMixin, name: str, part: object) -> object:
        if part is None:
            return None
        return processor_class.check_argument_for_proper_class(self, name, part)

    overrides = {"check_argument_for_proper_class": check_unless_missing}
    lenient_class = type(processor_class.__name__, (processor_class,), overrides)

    parameters = inspect.signature(processor_class.__init__).parameters
    saved = read_json(folder, "processor_config.json")
    arguments = {name: value for name, value in saved.items() if name in parameters}
    arguments |= dict.fromkeys(processor_class.get_attributes())
    arguments["tokenizer"] = tokenizer
    arguments["image_processor"] = transformers.AutoImageProcessor.from_pretrained(
        folder, backend="pil"
    )
    return lenient_class(**arguments)


class ImageReader:
    """Runs the model's processor on prompts that have images."""

    def __init__(self, processor: transformers.ProcessorMixin) -> None:
        self._processor = processor

    def read(
        self, text: str, files: Sequence[ContentPart], check_length: Callable[[int], int]
    ) -> transformers.BatchFeature:
        """Return the model's inputs for a rendered prompt that has a placeholder for each file.

        `check_length` raises if a prompt of so many tokens is too long for the model.
        """
        image_token = getattr(self._processor, "image_token", None)
        if image_token is None:
            return self._process(text, files)
        placeholder = str(image_token)
        if text.count(placeholder) != len(files):
            raise InvalidRequest(
                "the prompt's image placeholders do not match its images: put images in user turns",
                "messages",
            )
        if len(files) > 1:
            # Small files can be huge pictures, so count their tokens before holding them all.
            num_tokens = 0
            for file in files:
                num_tokens += self._process(placeholder, [file])["input_ids"].shape[1]
                check_length(num_tokens)
        return self._process(text, files)

    def _process(self, text: str, files: Sequence[ContentPart]) -> transformers.BatchFeature:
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

"""What the talker and the vocoder need to know of a codec, read from its configuration alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from omni_serve.errors import ConfigError
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import read_json

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_LONG_MEMORY_SECONDS = 1.0
"""The left context of a decoder whose attention or LSTM has no bound."""
_LOOK_AHEAD_SECONDS = 0.1


@dataclass(frozen=True)
class CodecSpec:
    """A frame is one step of the codec's slowest codebook. Its codes are in codebook order."""

    kind: str
    """transformers' `model_type`, or `snac`."""
    sample_rate: int
    samples_per_frame: int
    codebook_size: int
    codes_per_frame: tuple[int, ...]
    """How many codes of each codebook a frame has."""
    needs_all_codebooks: bool = False
    """If not, a frame may stop after any codebook, and only sounds coarser."""
    receptive_frames: int | None = None
    """How far the decoder looks to either side, if that is bounded."""
    streams_exactly: bool = False

    @property
    def frame_seconds(self) -> float:
        return self.samples_per_frame / self.sample_rate

    @property
    def left_context(self) -> int:
        return self.receptive_frames or self.frames_in(_LONG_MEMORY_SECONDS)

    @property
    def right_context(self) -> int:
        return self.receptive_frames or self.frames_in(_LOOK_AHEAD_SECONDS)

    def frames_in(self, seconds: float) -> int:
        return math.ceil(seconds * self.sample_rate / self.samples_per_frame)

    def takes(self, codes_per_frame: Sequence[int]) -> bool:
        """Whether it decodes frames that have so many codes of each of its first codebooks."""
        expected = self.codes_per_frame
        if not self.needs_all_codebooks:
            expected = expected[: len(codes_per_frame)]
        return tuple(codes_per_frame) == expected


def read_codec(model: str | None, stage_name: str) -> CodecSpec:
    """Describe the codec `model`, or raise ConfigError. It downloads only the configuration."""
    if model is None:
        raise ConfigError(f"{stage_name}.model: name a codec, such as kyutai/mimi")
    folder = str(hub.fetch(model, "config.json").parent)
    settings = read_json(folder, "config.json")
    kind = settings.get("model_type")
    with hub.reading(folder):
        if kind is None and "vq_strides" in settings:
            return _snac(settings, stage_name)
        if kind not in _READERS:
            raise ConfigError(
                f"{stage_name}.model: {model} is a {kind} model, and the codecs are "
                f"{', '.join(_READERS)} and snac"
            )
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(folder)
        if getattr(config, "audio_channels", 1) > 1 or getattr(config, "normalize", False):
            raise ConfigError(
                f"{stage_name}.model: {model} is stereo, or needs a loudness beside its codes"
            )
        return _READERS[kind](config)


def _mimi(config: "PreTrainedConfig") -> CodecSpec:
    is_causal = config.use_causal_conv and config.trim_right_ratio == 1
    has_plain_layers = config.pad_mode == "constant" and not config.use_conv_shortcut
    return CodecSpec(
        "mimi",
        config.sampling_rate,
        config.frame_size,
        config.codebook_size,
        (1,) * config.num_quantizers,
        streams_exactly=is_causal and has_plain_layers,
    )


def _dac(config: "PreTrainedConfig") -> CodecSpec:
    return CodecSpec(
        "dac",
        config.sampling_rate,
        math.prod(config.upsampling_ratios),
        config.codebook_size,
        (1,) * config.n_codebooks,
        receptive_frames=_receptive_steps(config.upsampling_ratios),
    )


def _encodec(config: "PreTrainedConfig") -> CodecSpec:
    codes_per_frame = (1,) * config.num_quantizers
    return CodecSpec(
        "encodec", config.sampling_rate, config.hop_length, config.codebook_size, codes_per_frame
    )


def _xcodec(config: "PreTrainedConfig") -> CodecSpec:
    return CodecSpec(
        "xcodec",
        config.sample_rate,
        config.hop_length,
        config.codebook_size,
        (1,) * config.num_quantizers,
        receptive_frames=_receptive_steps(config.acoustic_model_config.upsampling_ratios),
    )


def _xcodec2(config: "PreTrainedConfig") -> CodecSpec:
    codebook_size = math.prod(config.quantization_levels)
    return CodecSpec("xcodec2", config.sampling_rate, config.hop_length, codebook_size, (1,))


def _neucodec(config: "PreTrainedConfig") -> CodecSpec:
    codebook_size = math.prod(config.quantization_levels)
    return CodecSpec(
        "neucodec", config.output_sampling_rate, config.hop_length, codebook_size, (1,)
    )


def _snac(settings: dict[str, Any], stage_name: str) -> CodecSpec:
    if settings["attn_window_size"]:
        raise ConfigError(
            f"{stage_name}.model: only a SNAC without attention is supported, as is the speech one"
        )
    strides = settings["vq_strides"]
    steps_per_frame = max(strides)
    rates = settings["decoder_rates"]
    return CodecSpec(
        "snac",
        settings["sampling_rate"],
        steps_per_frame * math.prod(rates),
        settings["codebook_size"],
        tuple(steps_per_frame // stride for stride in strides),
        needs_all_codebooks=True,
        receptive_frames=math.ceil(_receptive_steps(rates) / steps_per_frame),
    )


def _receptive_steps(upsampling_ratios: Sequence[int]) -> int:
    """How many latent steps DAC's decoder, which X-Codec and SNAC share, looks to either side.

    It has a kernel of 7 at both ends. Each block is a transposed convolution, which reaches one
    step, and three kernels of 7 with dilations of 1, 3 and 9, which together reach 39.
    """
    steps = 3.0
    upsampling = 1
    for ratio in upsampling_ratios:
        steps += 1 / upsampling
        upsampling *= ratio
        steps += 39 / upsampling
    return math.ceil(steps + 3 / upsampling)


_READERS: dict[str, Callable[["PreTrainedConfig"], CodecSpec]] = {
    "mimi": _mimi,
    "dac": _dac,
    "encodec": _encodec,
    "neucodec": _neucodec,
    "xcodec": _xcodec,
    "xcodec2": _xcodec2,
}

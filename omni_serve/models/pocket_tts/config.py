"""The YAML format in which Pocket TTS's makers describe a model. An unknown key is refused."""

import math
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

HeadType = Literal["lsd", "flow_matching", "drifting", "pointwise"]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class FlowHeadConfig(_StrictModel):
    dim: PositiveInt
    depth: PositiveInt
    type: HeadType = "lsd"


class BackboneConfig(_StrictModel):
    d_model: PositiveInt
    num_heads: PositiveInt
    num_layers: PositiveInt
    hidden_scale: PositiveInt
    max_period: PositiveFloat
    attn_dim: PositiveInt | None = None
    num_kv_heads: PositiveInt | None = None
    dim_feedforward: PositiveInt | None = None

    @property
    def head_dim(self) -> int:
        return (self.attn_dim or self.d_model) // self.num_heads

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def intermediate_size(self) -> int:
        return self.dim_feedforward or self.d_model * self.hidden_scale


class TextTableConfig(_StrictModel):
    dim: PositiveInt
    n_bins: PositiveInt
    tokenizer: str
    tokenizer_path: str
    rank: PositiveInt | None = None


class FlowLMConfig(_StrictModel):
    dtype: str
    """The stage's own `dtype` decides the precision."""
    flow: FlowHeadConfig
    transformer: BackboneConfig
    lookup_table: TextTableConfig
    z_dim: PositiveInt | None = None
    insert_bos_before_voice: bool = False
    weights_path: str | None = None


class SEANetConfig(_StrictModel):
    dimension: PositiveInt
    channels: Literal[1]
    n_filters: PositiveInt
    n_residual_layers: Annotated[int, Field(ge=0)]
    ratios: list[PositiveInt]
    kernel_size: PositiveInt
    residual_kernel_size: PositiveInt
    last_kernel_size: PositiveInt
    dilation_base: PositiveInt
    pad_mode: Literal["constant"]
    compress: PositiveInt


class CodecTransformerConfig(_StrictModel):
    d_model: PositiveInt
    input_dimension: PositiveInt
    output_dimensions: tuple[PositiveInt]
    num_heads: PositiveInt
    num_layers: PositiveInt
    layer_scale: float
    context: PositiveInt
    max_period: PositiveFloat = 10_000
    dim_feedforward: PositiveInt


class LatentConfig(_StrictModel):
    dimension: PositiveInt
    output_dimension: PositiveInt


class CodecConfig(_StrictModel):
    dtype: str
    sample_rate: Literal[24_000]
    channels: Literal[1]
    frame_rate: PositiveFloat
    seanet: SEANetConfig
    transformer: CodecTransformerConfig
    quantizer: LatentConfig
    inner_dim: PositiveInt | None = None
    outer_dim: PositiveInt | None = None
    decoder_seanet: SEANetConfig | None = None
    decoder_transformer: CodecTransformerConfig | None = None
    weights_path: str | None = None

    @property
    def frame_samples(self) -> int:
        return round(self.sample_rate / self.frame_rate)

    @property
    def steps_per_frame(self) -> int:
        """How many steps of the codec's transformers make one frame."""
        return self.frame_samples // math.prod(self.seanet.ratios)

    @property
    def voice_size(self) -> int:
        """How many numbers the encoder gives for each frame of a recording."""
        return self.inner_dim or self.seanet.dimension


class PocketConfig(_StrictModel):
    flow_lm: FlowLMConfig
    mimi: CodecConfig
    weights_path: str
    weights_path_without_voice_cloning: str | None = None
    pad_with_spaces_for_short_inputs: bool = False
    remove_semicolons: bool = False
    append_terminal_punctuation: bool = True
    capitalize_first_letter: bool = True
    replace_characters: dict[Annotated[str, Field(min_length=1, max_length=1)], str] = {}
    model_recommended_frames_after_eos: Annotated[int, Field(ge=0)] | None = None
    default_temperature: Annotated[float, Field(ge=0)] = 0.3
    default_eos_threshold: float = -4.0

    @model_validator(mode="after")
    def _has_one_file_of_weights(self) -> Self:
        if self.flow_lm.weights_path or self.mimi.weights_path:
            raise ValueError(
                "flow_lm and mimi cannot have a weights_path of their own. Save the whole model "
                "as one file, and name that in the top-level weights_path"
            )
        return self

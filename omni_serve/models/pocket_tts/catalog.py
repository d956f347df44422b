"""The released models by their makers' names, with the commits that `pocket-tts` 4.0.1 pins.

The hub has only their weights, tokenizers and voices. Their sizes are therefore listed here.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from omni_serve.models.pocket_tts.config import (
    BackboneConfig,
    CodecConfig,
    CodecTransformerConfig,
    FlowHeadConfig,
    FlowLMConfig,
    HeadType,
    LatentConfig,
    PocketConfig,
    SEANetConfig,
    TextTableConfig,
)

GATED_REPO = "kyutai/pocket-tts"
OPEN_REPO = "kyutai/pocket-tts-without-voice-cloning"

PRESETS = (
    *("alba", "anna", "azelma", "bill_boerst", "caro_davy", "charles", "cosette", "daan"),
    *("eponine", "estelle", "eve", "fantine", "george", "giovanni", "jane", "javert", "jean"),
    *("juergen", "lola", "marius", "mary", "michael", "paul", "peter_yearsley", "rafael"),
    *("stuart_bell", "vera"),
)
DEFAULT_PRESETS = {
    "de": "juergen",
    "en": "alba",
    "es": "lola",
    "fr": "estelle",
    "it": "giovanni",
    "nl": "daan",
    "pt": "rafael",
}
"""A native speaker of each language, by its code."""


@dataclass(frozen=True)
class _Commits:
    """One release of weights: its commit in each of the two repositories."""

    gated: str
    open: str


_APRIL = _Commits(
    "19f95fe2df36e79fbd9f10008595cc4c977a0fcc", "d29db7978e464fb90cb3359ee0c69a273b9142cc"
)
_APRIL_24L = _Commits(
    "492522650173a0653b7575cdc25ae09810e5d741", "e81d79e8194ad4c7ce879c87a4258ef20cbf2487"
)
_SEPTEMBER = _Commits(
    "983151f13aaeab1b13c1e5e3c2c383d49a9edf3f", "e7205b6ee50e654a5ea19f0e9df2b0813b05e921"
)
_SEPTEMBER_2 = _Commits(
    "7f364c05d1be3faf2b234cdbe4cbb68a026d4218", "575d14372df89a4534bcb989870a34e77544b09f"
)
_DRIFTING = _Commits(
    "75cfe24e3142233bb81887fed3482e9652bb4a6e", "a5ce31f3eba7a3b0cb9c24ba2015b098f278eaae"
)
_OCTOBER = _Commits(
    "db04f0e653473e5c7333c69686ac92b7460b0c1d", "a7056f505a4a8ca72d8b5fb1440071d6f1a35739"
)
_LANGUAGES = _Commits(
    "3e82814a68665eec246ff649b14c71331f955c06", "1e08e6a23401048648a9fdcfde2f89348215c2a7"
)
_EARLIER_LANGUAGES = _Commits(
    "2dd944b099d06bb9edbd221fef138685711d9bf0", "4e1e0a3e611c51c0b4ed8174fc10f32a54644303"
)
_ENGLISH_TOKENIZERS = "00eac05ed3d16bdc3f6b5d598874019c34a89214"
_SMALL_TOKENIZERS = "08ffc58775e62aad9409511b9591c9af626270f3"
_FRENCH_TOKENIZERS = "8843db76457a91db32077edf8dfcd1c0e3e755fd"
_OTHER_TOKENIZERS = _EARLIER_LANGUAGES.open

# A model speaks nonsense for a character that its training text never had.
_APOSTROPHES = {"’": "'", "‘": "'"}
_DASHES = {"–": ",", "—": ","}
_BOOK_MARKS = {**dict.fromkeys('"“”„«»()[]', ""), **_APOSTROPHES, "–": ","}
_REPLACEMENTS = {
    "dutch": _BOOK_MARKS,
    "french": {**_BOOK_MARKS, ":": ","},
    "german": {**_BOOK_MARKS, **_DASHES},
    "italian": _BOOK_MARKS,
    "portuguese": _BOOK_MARKS,
    "spanish": {**_BOOK_MARKS, "¡": "", "¿": ""},
}


def preset_location(name: str, voice: str) -> str:
    return _location(OPEN_REPO, name, f"embeddings/{voice}.safetensors", _OCTOBER.open)


def _location(repo: str, name: str, file: str, commit: str) -> str:
    return f"hf://{repo}/languages/{name}/{file}@{commit}"


def _seanet(dimension: int, n_filters: int, kernel_size: int) -> SEANetConfig:
    return SEANetConfig(
        dimension=dimension,
        channels=1,
        n_filters=n_filters,
        n_residual_layers=1,
        ratios=[6, 5, 4],
        kernel_size=kernel_size,
        residual_kernel_size=3,
        last_kernel_size=3,
        dilation_base=2,
        pad_mode="constant",
        compress=2,
    )


def _codec_transformer(
    width: int, heads: int, layers: int, window: int, intermediate_size: int
) -> CodecTransformerConfig:
    return CodecTransformerConfig(
        d_model=width,
        input_dimension=width,
        output_dimensions=(width,),
        num_heads=heads,
        num_layers=layers,
        layer_scale=0.01,
        context=window,
        dim_feedforward=intermediate_size,
    )


def _codec(
    decoder_seanet: SEANetConfig | None = None,
    decoder_transformer: CodecTransformerConfig | None = None,
) -> CodecConfig:
    """All models have the same size of encoder. Only the small ones have another decoder."""
    seanet = _seanet(512, n_filters=64, kernel_size=7)
    decoder_width = (decoder_seanet or seanet).dimension
    return CodecConfig(
        dtype="float32",
        sample_rate=24_000,
        channels=1,
        frame_rate=12.5,
        seanet=seanet,
        transformer=_codec_transformer(512, heads=8, layers=2, window=250, intermediate_size=2048),
        quantizer=LatentConfig(dimension=32, output_dimension=decoder_width),
        inner_dim=32,
        outer_dim=decoder_width,
        decoder_seanet=decoder_seanet,
        decoder_transformer=decoder_transformer,
    )


def _full_size(
    name: str,
    commits: _Commits,
    tokenizer_path: str,
    replacements: Mapping[str, str],
    head: HeadType = "lsd",
) -> PocketConfig:
    """A model of 100 million weights, or its twin with 24 layers."""
    backbone = BackboneConfig(
        d_model=1024,
        num_heads=16,
        num_layers=24 if name.endswith("_24l") else 6,
        hidden_scale=4,
        max_period=10_000,
    )
    flow_lm = FlowLMConfig(
        dtype="float32",
        flow=FlowHeadConfig(dim=512, depth=6, type=head),
        transformer=backbone,
        lookup_table=TextTableConfig(
            dim=1024, n_bins=4000, tokenizer="tokenizers", tokenizer_path=tokenizer_path
        ),
        insert_bos_before_voice=True,
    )
    return PocketConfig(
        flow_lm=flow_lm,
        mimi=_codec(),
        weights_path=_location(GATED_REPO, name, "model.safetensors", commits.gated),
        weights_path_without_voice_cloning=_location(
            OPEN_REPO, name, "model.safetensors", commits.open
        ),
        remove_semicolons=name.startswith(("french", "german")),
        replace_characters=dict(replacements),
    )


def _english(
    name: str, commits: _Commits, tokenizer_of: str, head: HeadType = "lsd"
) -> PocketConfig:
    tokenizer = _location(OPEN_REPO, tokenizer_of, "tokenizer.json", _ENGLISH_TOKENIZERS)
    return _full_size(name, commits, tokenizer, _APOSTROPHES, head)


def _other_language(name: str) -> PocketConfig:
    language = name.removesuffix("_24l")
    commits = _LANGUAGES
    if name in ("dutch_24l", "german_24l", "portuguese_24l", "spanish_24l"):
        commits = _EARLIER_LANGUAGES
    tokenizer_commit = _FRENCH_TOKENIZERS if language == "french" else _OTHER_TOKENIZERS
    tokenizer = _location(OPEN_REPO, name, "tokenizer.json", tokenizer_commit)
    return _full_size(name, commits, tokenizer, _REPLACEMENTS[language])


@dataclass(frozen=True)
class _SmallSize:
    backbone: BackboneConfig
    head: FlowHeadConfig
    text_rank: int | None
    decoder_filters: int
    decoder_layers: int


def _small_backbone(
    width: int, heads: int, intermediate_size: int, attn_dim: int | None, kv_heads: int | None
) -> BackboneConfig:
    return BackboneConfig(
        d_model=width,
        num_heads=heads,
        num_layers=8,
        hidden_scale=1,
        max_period=10_000,
        attn_dim=attn_dim,
        num_kv_heads=kv_heads,
        dim_feedforward=intermediate_size,
    )


_SMALL_SIZES = {
    "18m": _SmallSize(
        _small_backbone(512, heads=8, intermediate_size=512, attn_dim=None, kv_heads=None),
        FlowHeadConfig(dim=192, depth=4, type="drifting"),
        text_rank=None,
        decoder_filters=32,
        decoder_layers=12,
    ),
    "7m": _SmallSize(
        _small_backbone(224, heads=8, intermediate_size=224, attn_dim=512, kv_heads=2),
        FlowHeadConfig(dim=192, depth=4, type="drifting"),
        text_rank=64,
        decoder_filters=32,
        decoder_layers=12,
    ),
    "2m": _SmallSize(
        _small_backbone(112, heads=3, intermediate_size=96, attn_dim=192, kv_heads=1),
        FlowHeadConfig(dim=64, depth=4, type="pointwise"),
        text_rank=32,
        decoder_filters=24,
        decoder_layers=4,
    ),
}


def _small(name: str, size: _SmallSize) -> PocketConfig:
    text_table = TextTableConfig(
        dim=size.backbone.d_model,
        n_bins=4000,
        tokenizer="sentencepiece",
        tokenizer_path=_location(OPEN_REPO, name, "tokenizer.model", _SMALL_TOKENIZERS),
        rank=size.text_rank,
    )
    flow_lm = FlowLMConfig(
        dtype="float32",
        flow=size.head,
        transformer=size.backbone,
        lookup_table=text_table,
        z_dim=64,
        insert_bos_before_voice=True,
    )
    codec = _codec(
        _seanet(128, size.decoder_filters, kernel_size=3),
        _codec_transformer(128, 4, size.decoder_layers, window=50, intermediate_size=384),
    )
    return PocketConfig(
        flow_lm=flow_lm,
        mimi=codec,
        weights_path=_location(GATED_REPO, name, "model.safetensors", _OCTOBER.gated),
        weights_path_without_voice_cloning=_location(
            OPEN_REPO, name, "model.safetensors", _OCTOBER.open
        ),
        replace_characters={**_APOSTROPHES, **_DASHES},
        default_eos_threshold=-1,
    )


def _all_models() -> dict[str, PocketConfig]:
    models = {}
    for name, commits, tokenizer_of in [
        ("english", _OCTOBER, "english"),
        ("english_2026-04", _APRIL, "english_2026-04"),
        ("english_2026-04_24l", _APRIL_24L, "english_2026-04_24l"),
        ("english_2026-09", _SEPTEMBER, "english_2026-09"),
        ("english_2026-09_24l", _SEPTEMBER, "english_2026-09_24l"),
        ("english_2026-09_2", _SEPTEMBER_2, "english_2026-09"),
        ("english_2026-10", _OCTOBER, "english_2026-09"),
    ]:
        models[name] = _english(name, commits, tokenizer_of)
    name = "english_drifting_26-09"
    models[name] = _english(name, _DRIFTING, "english_2026-09", head="drifting")
    for label, size in _SMALL_SIZES.items():
        for name in (f"english_{label}_2026-10", f"english_{label}_refl_2026-10"):
            models[name] = _small(name, size)
    for language in _REPLACEMENTS:
        for name in (language, f"{language}_24l"):
            models[name] = _other_language(name)
    return models


MODELS = _all_models()

"""The loaders take exactly the tensors of the released 1.7B and its codec, on the meta device.

The names and shapes here are those of the release. None comes from our own networks.
"""

import json
import math

import pytest
import torch
from transformers import MimiModel
from transformers.core_model_loading import revert_weight_conversion

from omni_serve.config.schema import Stage
from omni_serve.engines import Setup
from omni_serve.errors import ConfigError
from omni_serve.generation.torch.placement import Placement
from omni_serve.models.qwen3_tts import checkpoint, model, networks
from omni_serve.models.qwen3_tts.vocoder import Qwen3TTSVocoder
from scripts.tiny_qwen3_tts import settings

CONFIG, CODEC_CONFIG = settings("voice_design", "1.7B")


def under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def numbered(prefix, count, shapes):
    return {f"{prefix}.{n}.{name}": shape for n in range(count) for name, shape in shapes.items()}


def with_bias(prefix, *shape, transposed=False):
    return {f"{prefix}.weight": shape, f"{prefix}.bias": (shape[transposed],)}


def attention(width, queries, keys):
    return {
        "self_attn.q_proj.weight": (queries, width),
        "self_attn.k_proj.weight": (keys, width),
        "self_attn.v_proj.weight": (keys, width),
        "self_attn.o_proj.weight": (width, queries),
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
    }


def gated_mlp(width, inner):
    widening = {f"mlp.{name}_proj.weight": (inner, width) for name in ("gate", "up")}
    return widening | {"mlp.down_proj.weight": (width, inner)}


def qwen3(depth, width):
    head_norms = {f"self_attn.{name}_norm.weight": (128,) for name in "qk"}
    layer = attention(width, 2048, 1024) | gated_mlp(width, 3 * width) | head_norms
    return numbered("layers", depth, layer) | {"norm.weight": (width,)}


def snake(prefix, channels):
    return {f"{prefix}.alpha": (channels,), f"{prefix}.beta": (channels,)}


LAYER_SCALES = {f"{name}_layer_scale.scale": (512,) for name in ("self_attn", "mlp")}
TALKER = {
    **under("model", qwen3(28, 2048)),
    "model.text_embedding.weight": (151936, 2048),
    "model.codec_embedding.weight": (3072, 2048),
    "codec_head.weight": (3072, 2048),
    **with_bias("text_projection.linear_fc1", 2048, 2048),
    **with_bias("text_projection.linear_fc2", 2048, 2048),
    **under("code_predictor.model", qwen3(5, 1024)),
    **numbered("code_predictor.model.codec_embedding", 15, {"weight": (2048, 2048)}),
    **numbered("code_predictor.lm_head", 15, {"weight": (2048, 1024)}),
    **with_bias("code_predictor.small_to_mtp_projection", 1024, 2048),
}


def quantizer(prefix, layers, count, codebook):
    projections = {"input_proj.weight": (256, 512, 1), "output_proj.weight": (512, 256, 1)}
    return under(prefix, projections | numbered(layers, count, codebook))


def codec_decoder():
    codebook = {"_codebook.embedding_sum": (2048, 256), "_codebook.cluster_usage": (2048,)}
    layer = attention(512, 1024, 1024) | gated_mlp(512, 1024) | LAYER_SCALES
    upsampling = {
        **with_bias("0.conv", 1024, 1024, 2),
        **with_bias("1.dwconv.conv", 1024, 1, 7),
        **with_bias("1.norm", 1024),
        **with_bias("1.pwconv1", 4096, 1024),
        **with_bias("1.pwconv2", 1024, 4096),
        "1.gamma": (1024,),
    }
    shapes = {
        **quantizer("quantizer.rvq_first", "vq.layers", 1, codebook),
        **quantizer("quantizer.rvq_rest", "vq.layers", 15, codebook),
        **with_bias("pre_conv.conv", 1024, 512, 3),
        **with_bias("pre_transformer.input_proj", 512, 1024),
        **numbered("pre_transformer.layers", 8, layer),
        "pre_transformer.norm.weight": (512,),
        **with_bias("pre_transformer.output_proj", 1024, 512),
        **numbered("upsample", 2, upsampling),
        **with_bias("decoder.0.conv", 1536, 1024, 7),
        **snake("decoder.5", 96),
        **with_bias("decoder.6.conv", 1, 96, 7),
    }
    for index, stride in enumerate((8, 5, 4, 3), 1):
        block = f"decoder.{index}.block"
        channels = 1536 >> index
        shapes |= snake(f"{block}.0", 2 * channels)
        shapes |= with_bias(f"{block}.1.conv", 2 * channels, channels, 2 * stride, transposed=True)
        for unit in (2, 3, 4):
            for half, kernel in [(1, 7), (2, 1)]:
                shapes |= snake(f"{block}.{unit}.act{half}", channels)
                shapes |= with_bias(f"{block}.{unit}.conv{half}.conv", channels, channels, kernel)
    return shapes


def codec_encoder():
    codebook = {"embed_sum": (2048, 256), "cluster_usage": (2048,), "initialized": (1,)}
    codebook = under("codebook", codebook)
    layer = {
        **attention(512, 512, 512),
        **LAYER_SCALES,
        "input_layernorm.bias": (512,),
        "post_attention_layernorm.bias": (512,),
        "mlp.fc1.weight": (2048, 512),
        "mlp.fc2.weight": (512, 2048),
    }
    shapes = {
        **with_bias("encoder.layers.0.conv", 64, 1, 7),
        **with_bias("encoder.layers.14.conv", 512, 1024, 3),
        **numbered("encoder_transformer.layers", 8, layer),
        "downsample.conv.weight": (512, 512, 4),
        **quantizer("quantizer.semantic_residual_vector_quantizer", "layers", 1, codebook),
        **quantizer("quantizer.acoustic_residual_vector_quantizer", "layers", 31, codebook),
    }
    for index, stride in enumerate((4, 5, 6, 8)):
        channels = 64 << index
        block = f"encoder.layers.{3 * index + 1}.block"
        shapes |= with_bias(f"{block}.1.conv", channels // 2, channels, 3)
        shapes |= with_bias(f"{block}.3.conv", channels, channels // 2, 1)
        shapes |= with_bias(
            f"encoder.layers.{3 * index + 3}.conv", 2 * channels, channels, 2 * stride
        )
    return shapes


CODEC = under("decoder", codec_decoder()) | under("encoder", codec_encoder())


def test_the_lists_add_up_to_the_releases_counts():
    assert (len(TALKER), sum(map(math.prod, TALKER.values()))) == (404, 1_916_676_352)
    assert (len(CODEC), sum(map(math.prod, CODEC.values()))) == (496, 170_557_441)


@pytest.fixture
def stored():
    return under("talker", TALKER) | CODEC


@pytest.fixture
def setup(stored, tmp_path, monkeypatch):
    """A stage on the meta device, whose checkpoint's files hold the tensors in `stored`."""
    (tmp_path / "speech_tokenizer").mkdir()
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "speech_tokenizer/config.json").write_text(json.dumps(CODEC_CONFIG))
    for files in ("talker_files", "codec_files"):
        monkeypatch.setattr(checkpoint.TTSCheckpoint, files, lambda _: [tmp_path])

    def load_file(_):
        return {name: torch.empty(shape, device="meta") for name, shape in stored.items()}

    monkeypatch.setattr(checkpoint, "load_file", load_file)
    monkeypatch.setattr(
        Placement, "of", lambda _: Placement((torch.device("meta"),), torch.bfloat16)
    )
    return Setup("stage", Stage(engine="x", model=str(tmp_path), dtype="bfloat16"))


def test_the_talker_loads_every_tensor_and_would_notice_one_more(setup, stored):
    talker = model._load_torch(checkpoint.TTSCheckpoint(setup)).modules
    assert {name: weight.shape for name, weight in talker.state_dict().items()} == TALKER
    stored["talker.codec_head.bias"] = (3072,)
    with pytest.raises(ConfigError, match=r"no place for, such as talker\.codec_head\.bias"):
        model._load_torch(checkpoint.TTSCheckpoint(setup))


def test_the_vocoder_loads_the_codecs_decoder_and_makes_80_ms_a_frame(setup):
    runner = Qwen3TTSVocoder(setup).runner
    addresses, frames = (torch.from_numpy(array).to("meta") for array in runner._padding(3))
    with torch.inference_mode():
        assert runner.forward(addresses, frames).shape == (3, 1920)


def test_the_codecs_encoder_has_the_releases_tensors():
    with torch.device("meta"):
        mimi = MimiModel(networks.encoder_config(CODEC_CONFIG["encoder_config"]))
    weights = revert_weight_conversion(mimi, mimi.state_dict())
    ours = {n: w.shape for n, w in weights.items() if not n.startswith(("decoder", "upsample"))}
    assert ours == codec_encoder()

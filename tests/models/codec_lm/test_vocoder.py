"""`codec.vocoder` against each codec's own decoding of the whole, on tiny random weights."""

import json

import numpy as np
import pytest
import snac
import torch
import transformers

from omni_serve.errors import ConfigError, PayloadError
from omni_serve.models.codec_lm.vocoder import AnyCodecVocoder
from tests.generation.codec.test_layers import tiny_mimi
from tests.models.driving import build, drive

SEMANTIC = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SEMANTIC |= {"intermediate_size": 16}
DAC = {"encoder_hidden_size": 2, "decoder_hidden_size": 32, "downsampling_ratios": [2, 4, 5, 8]}
FSQ = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
FSQ |= {"num_attention_heads": 2, "num_key_value_heads": 2, "encoder_hidden_size": 2}
FSQ |= {"quantization_levels": [4, 4], "quantization_dim": 48, "semantic_model_config": SEMANTIC}
CONFIGS = {
    "dac": {**DAC, "n_codebooks": 3, "codebook_size": 16},
    "encodec": {
        "hidden_size": 8,
        "num_filters": 2,
        "codebook_size": 16,
        "target_bandwidths": [1.0],
    },
    "xcodec": {
        "acoustic_model_config": {**DAC, "hidden_size": 8},
        "semantic_model_config": {**SEMANTIC, "conv_dim": [8] * 7},
        "codebook_size": 16,
        "target_bandwidths": [0.5],
    },
    "neucodec": FSQ,
    "xcodec2": FSQ,
}
SNAC = {"sampling_rate": 24_000, "encoder_dim": 2, "encoder_rates": [2, 4, 8, 8], "decoder_dim": 32}
SNAC |= {"decoder_rates": [8, 8, 4, 2], "attn_window_size": None, "codebook_size": 16}
SNAC |= {"vq_strides": [4, 2, 1]}


def save_codec(folder, kind, noise=False):
    """Return the codec's own decoding, from `[frames, frame_size]` codes to samples."""
    torch.manual_seed(0)
    if kind == "snac":
        model = snac.SNAC(**SNAC, noise=noise).requires_grad_(False)
        (folder / "config.json").write_text(json.dumps({**SNAC, "noise": noise}))
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    elif kind == "mimi":
        model = tiny_mimi()
        model.save_pretrained(folder)
    else:
        config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
        model = transformers.AutoModel.from_config(config).eval().requires_grad_(False)
        for name, weight in model.state_dict().items():
            if name.endswith(("codebook.embed", "codebook.weight")):
                weight.normal_()
            elif kind in ("dac", "xcodec") and weight.ndim == 3 and "alpha" not in name:
                weight.normal_(std=0.7 / weight[0].numel() ** 0.5)
        model.save_pretrained(folder)

    def decode(frames):
        codes = torch.tensor(frames)
        if kind == "snac":
            audio = model.decode([level.reshape(1, -1) for level in codes.split([1, 2, 4], 1)])
        elif kind == "encodec":
            audio = model.decode(codes.T[None, None], [None]).audio_values
        else:
            audio = model.decode(audio_codes=codes.T[None]).audio_values
        return audio.flatten().numpy()

    return decode


def frames_of(count, width, seed=0):
    return np.random.default_rng(seed).integers(16, size=(count, width))


def one_by_one(*utterances):
    payloads = []
    for frames in utterances:
        payloads += [{"codes": frame[None]} for frame in frames]
        payloads.append({"codes": frames[:0], "ends": True})
    return payloads


def audio_of(run):
    assert run.finish_reason == "stop", run.error
    return np.concatenate([chunk["audio"] for chunk in run.chunks])


def error_of(audio, expected):
    assert audio.shape == expected.shape
    return np.linalg.norm(audio - expected) / np.linalg.norm(expected - expected.mean())


@pytest.mark.parametrize(
    ("kind", "widths", "tolerance"),
    [
        ("mimi", (4, 1), 1e-4),
        ("dac", (3, 2), 1e-4),
        ("xcodec", (2, 2), 1e-4),
        ("snac", (7, 7), 1e-4),
        ("encodec", (3, 2), 1e-2),
        ("neucodec", (1, 1), 0.25),
        ("xcodec2", (1, 1), 0.25),
    ],
)
def test_chunks_add_up_to_each_utterances_whole_decode(tmp_path, kind, widths, tolerance):
    decode = save_codec(tmp_path, kind)
    engine = build(AnyCodecVocoder, tmp_path)
    requests = [
        [frames_of(100, widths[0]), frames_of(3, widths[0], seed=1)],
        [frames_of(40, widths[1], seed=2)],
    ]
    inputs = [one_by_one(*utterances) for utterances in requests]
    runs = drive(engine, inputs, live=[True, False])
    for utterances, run in zip(requests, runs, strict=True):
        expected = np.concatenate([decode(frames) for frames in utterances])
        assert error_of(audio_of(run), expected) < tolerance
    assert len(runs[0].chunks) > 3

    for cut in (1, 2, len(runs[0].chunks) - 1):
        (rest,) = drive(engine, inputs[:1], sent=runs[0].marks[:cut])
        missing = np.concatenate([chunk["audio"] for chunk in runs[0].chunks[cut:]])
        np.testing.assert_allclose(audio_of(rest), missing, atol=1e-4)


def test_snacs_noise_follows_from_the_seed_in_any_batch(tmp_path):
    save_codec(tmp_path, "snac", noise=True)
    inputs = [one_by_one(frames_of(20, 7))] * 3
    runs = drive(build(AnyCodecVocoder, tmp_path), inputs, seed=[1, 2, 1])
    first, other, again = map(audio_of, runs)
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize("kind", ["mimi", "dac"])
def test_codes_that_the_codec_lacks_are_refused(tmp_path, kind):
    save_codec(tmp_path, kind)
    engine = build(AnyCodecVocoder, tmp_path)
    for codes in ([[16]], [[-1]], [[0] * 5], [0], [[0.5]]):
        with pytest.raises(PayloadError, match="each from 0 to 15"):
            drive(engine, [[{"codes": np.array(codes)}]])


def test_a_model_that_is_no_codec_is_refused(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=r"stage\.model: .* is a llama model, and the codecs are"):
        build(AnyCodecVocoder, tmp_path)

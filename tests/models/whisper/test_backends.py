"""Both backends on small random weights."""

import json
import re
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

from omni_serve.errors import ConfigError
from omni_serve.generation.torch.placement import use_threads
from omni_serve.kernels import int16
from omni_serve.kernels.int8.checks import UnsupportedModel
from omni_serve.kernels.int8.target import Int8Target
from omni_serve.models.whisper import int8
from omni_serve.models.whisper.engine import Whisper
from omni_serve.models.whisper.int8 import Int8Whisper, read_sizes
from omni_serve.models.whisper.int8_kernel import WhisperKernel
from omni_serve.models.whisper.model import MEL_PEAK, DecoderCall, DecoderState, TorchWhisper
from omni_serve.models.whisper.pauses import FRAME, RATE
from tests.models.driving import build

EXTRACTOR = WhisperFeatureExtractor()
TOKENS = list(range(5, 125))
FEEDS = [(0, 1), (1, 4), (4, 5), (5, 119), (119, 120)]


def sound(rows):
    time = np.arange(rows * FRAME) / RATE
    noise = np.random.default_rng(rows).normal(0, 0.01, len(time))
    return (np.sin(900 * time**2) * np.sin(9 * time) / 3 + noise).astype(np.float32)


def config(**changes):
    sizes = {"ffn_dim": 192, "layers": 2, "attention_heads": 2}
    both = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    return WhisperConfig(**{"d_model": 64, "init_std": 0.15, **both, **changes})


def random_model(**changes):
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(config(**changes)).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 1:  # Biases and gains begin as zeros and ones.
            weight += torch.randn_like(weight) / 5
    return model


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    model = random_model()
    made = [
        TorchWhisper(model, EXTRACTOR.mel_filters),
        Int8Whisper(model, EXTRACTOR.mel_filters, tmp_path_factory.mktemp("whisper")),
    ]
    for backend in made:
        backend.precompute_padding()
    return made


def encoded(backend, *lengths):
    windows = [backend.make_window(sound(rows), rows) for rows in lengths]
    while not windows[0].done:
        backend.encode(windows)
    return windows


def read(backend, windows):
    """[windows, feeds, vocabulary]"""
    states = [DecoderState(window) for window in windows]
    steps = [backend.decode([DecoderCall(s, TOKENS[a:b]) for s in states]) for a, b in FEEDS]
    return np.stack(steps, axis=1)


def error(made, wanted):
    return float(np.std(np.asarray(made - wanted)) / np.std(np.asarray(wanted)))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {
            "activation_function": "relu",
            "decoder_attention_heads": 4,
            "scale_embedding": True,
            "tie_word_embeddings": False,
        },
    ],
)
def test_a_whole_window_in_float32_gives_the_logits_of_transformers(changes):
    model = random_model(**changes)
    backend = TorchWhisper(model, EXTRACTOR.mel_filters)
    mel = EXTRACTOR(sound(1500), sampling_rate=RATE, return_tensors="pt").input_features
    mel = mel - mel.max() + (MEL_PEAK + 4) / 4
    expected = model(mel, decoder_input_ids=torch.tensor([TOKENS])).logits[0]
    (logits,) = read(backend, encoded(backend, 1500))
    np.testing.assert_allclose(logits, expected[[end - 1 for _, end in FEEDS]], atol=2e-3)


@pytest.mark.parametrize("rows", [7, 112, 203, 1498, 1500])
def test_int8_is_near_float32_in_its_logits_and_its_cross_attention(backends, rows):
    logits, scores = [], []
    for backend in backends:
        (window,) = encoded(backend, rows)
        logits.append(read(backend, [window, window.masked_to(2, 5)]))
        state = DecoderState(window, cross_attention=[])
        backend.decode([DecoderCall(state, TOKENS[:9])])
        scores.append(torch.stack(state.cross_attention))
    assert error(logits[1], logits[0]) < 0.06 and error(scores[1], scores[0]) < 0.1


def test_neither_others_nor_threads_change_a_bit_of_int8(backends):
    backend, threads = backends[1], torch.get_num_threads()
    together = read(backend, encoded(backend, 70, 203, 21))
    use_threads(1)
    alone = [read(backend, encoded(backend, rows))[0] for rows in (70, 203, 21)]
    use_threads(threads)
    np.testing.assert_array_equal(together, alone)


@pytest.mark.usefixtures("graphs")
def test_window_attention_does_not_overflow_with_or_without_int16_instructions(
    tmp_path, monkeypatch
):
    """With no queries and equal values, every product of the weights and values is the largest."""
    model = random_model(vocab_size=200, pad_token_id=0)
    for layer in model.model.decoder.layers:
        for parameter in layer.encoder_attn.q_proj.parameters():
            parameter.zero_()
        layer.encoder_attn.v_proj.weight.zero_()
        layer.encoder_attn.v_proj.bias.fill_(1)

    def logits(backend):
        return read(backend, encoded(backend, 1500))

    own = logits(Int8Whisper(model, EXTRACTOR.mel_filters, tmp_path))
    assert error(own, logits(TorchWhisper(model, EXTRACTOR.mel_filters))) < 0.06

    host = Int8Target.host()
    other = replace(host, features=host.features[::-1])  # This gives it a cache key of its own.
    monkeypatch.setattr(Int8Target, "host", lambda: other)
    monkeypatch.setattr(int16, "instruction", lambda processor: None)
    np.testing.assert_array_equal(logits(Int8Whisper(model, EXTRACTOR.mel_filters, tmp_path)), own)


@pytest.mark.parametrize(
    ("triple", "name", "features", "instruction"),
    [
        ("x86_64-linux-gnu", "alderlake", "+avx2 +avxvnni +f16c", "c4 .. .[5d] 53"),
        ("aarch64-linux-gnu", "neoverse-n1", "+dotprod", ".. 9[4-7] [89]. 4e"),
    ],
)
def test_the_kernel_compiles_for_other_processors(triple, name, features, instruction):
    cpu = Int8Target(triple, name, tuple(features.split()))
    compiled = cpu.compile(WhisperKernel(read_sizes(config()), cpu).source())
    assert len(re.findall(instruction, compiled.hex(" "))) >= 16


@pytest.mark.usefixtures("graphs")
def test_a_checkpoint_is_quantised_once_and_again_when_it_changes(tmp_path, monkeypatch):
    pack_weights = Mock(wraps=int8._pack_weights)
    monkeypatch.setattr(int8, "_pack_weights", pack_weights)
    model = random_model()
    folder = tmp_path / "whisper"

    def logits():
        backend = Int8Whisper(model, EXTRACTOR.mel_filters, folder)
        return read(backend, encoded(backend, 1500))

    model.save_pretrained(folder)
    first = logits()
    np.testing.assert_array_equal(logits(), first)
    assert pack_weights.call_count == 1
    model.model.decoder.layer_norm.bias += 1
    model.save_pretrained(folder)
    assert error(logits(), first) > 0.1


def test_int8_reads_no_further_than_the_context(backends):
    state = DecoderState(*encoded(backends[1], 7))
    with pytest.raises(IndexError):
        backends[1].decode([DecoderCall(state, [5] * (backends[1].max_tokens + 1))])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"d_model": 96}, "multiples of 64"),
        ({"d_model": 2048}, "heads are larger than 512"),
        ({"decoder_ffn_dim": 128}, "MLPs of different sizes"),
        ({"encoder_attention_heads": 4}, "different numbers of heads"),
        ({"activation_function": "relu"}, "activation_function is relu"),
        ({"quantization_config": {"bits": 4}}, "quantised already"),
        ({"use_rope": True}, "the key use_rope"),
    ],
)
def test_a_model_that_the_kernel_would_misread_is_declined(change, reason):
    assert read_sizes(config()).head_dim == 32
    with pytest.raises(UnsupportedModel, match=reason):
        read_sizes(config(**change))


@pytest.mark.parametrize(
    ("change", "preprocessor", "dtype", "reason"),
    [
        ({"is_causal": False}, {}, "float32", "must be causal"),
        ({"max_source_positions": 500}, {}, "auto", "windows of 10 s"),
        ({}, {"hop_length": 80}, "auto", "hop_length 80"),
        ({"activation_function": "relu"}, {}, "int8", "cannot run in int8: its activation"),
    ],
)
def test_a_checkpoint_that_would_be_transcribed_wrongly_is_refused(
    change, preprocessor, dtype, reason, tmp_path
):
    config(**change).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    with pytest.raises(ConfigError, match=reason):
        build(Whisper, str(tmp_path), dtype=dtype, devices="cpu")

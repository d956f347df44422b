"""Both backends on small random weights."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from omni_serve.errors import ConfigError
from omni_serve.kernels import int16
from omni_serve.kernels.int8.checks import UnsupportedModel
from omni_serve.kernels.int8.target import Int8Target
from omni_serve.models.whisper import int8_weights
from omni_serve.models.whisper.checkpoint import DEFAULT_SIZES, WhisperCheckpoint
from omni_serve.models.whisper.engine import Whisper
from omni_serve.models.whisper.int8 import Int8Whisper
from omni_serve.models.whisper.int8_kernel import WhisperKernel
from omni_serve.models.whisper.int8_weights import read_sizes
from omni_serve.models.whisper.languages import LANGUAGE_NAMES
from omni_serve.models.whisper.model import MEL_PEAK, DecoderCall, DecoderState
from omni_serve.models.whisper.pauses import FRAME, RATE
from omni_serve.models.whisper.torch_model import FLOAT32_ON_CPU, TorchWhisper
from scripts.gpu import whisper as trial
from tests.models.driving import build

EXTRACTOR = WhisperFeatureExtractor()
THREADS = torch.get_num_threads()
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


def saved(model, folder):
    model.save_pretrained(folder)
    return WhisperCheckpoint.read(str(folder))


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    checkpoint = saved(random_model(), tmp_path_factory.mktemp("whisper"))
    made = [TorchWhisper(checkpoint, FLOAT32_ON_CPU, THREADS), Int8Whisper(checkpoint, 2)]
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
def test_a_whole_window_in_float32_gives_the_logits_of_transformers(changes, tmp_path):
    model = random_model(**changes)
    backend = TorchWhisper(saved(model, tmp_path), FLOAT32_ON_CPU, THREADS)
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
        logits.append(read(backend, [window, backend.masked(window, 2, 5)]))
        state = DecoderState(window, cross_attention=[])
        backend.decode([DecoderCall(state, TOKENS[:9])])
        scores.append(np.stack(state.cross_attention))
    assert error(logits[1], logits[0]) < 0.06 and error(scores[1], scores[0]) < 0.1


def test_neither_others_nor_threads_change_a_bit_of_int8(backends):
    backend = backends[1]
    together = read(backend, encoded(backend, 70, 203, 21))
    backend.use_threads(1)
    alone = [read(backend, encoded(backend, rows))[0] for rows in (70, 203, 21)]
    backend.use_threads(2)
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

    checkpoint = saved(model, tmp_path)
    own = logits(Int8Whisper(checkpoint, 2))
    assert error(own, logits(TorchWhisper(checkpoint, FLOAT32_ON_CPU, THREADS))) < 0.06

    host = Int8Target.host()
    other = replace(host, features=host.features[::-1])  # This gives it a cache key of its own.
    monkeypatch.setattr(Int8Target, "host", lambda: other)
    monkeypatch.setattr(int16, "instruction", lambda processor: None)
    np.testing.assert_array_equal(logits(Int8Whisper(checkpoint, 2)), own)


@pytest.mark.parametrize(
    ("triple", "name", "features", "instruction"),
    [
        ("x86_64-linux-gnu", "alderlake", "+avx2 +avxvnni +f16c", "c4 .. .[5d] 53"),
        ("aarch64-linux-gnu", "neoverse-n1", "+dotprod", ".. 9[4-7] [89]. 4e"),
    ],
)
def test_the_kernel_compiles_for_other_processors(triple, name, features, instruction):
    cpu = Int8Target(triple, name, tuple(features.split()))
    compiled = cpu.compile(WhisperKernel(read_sizes(config().to_dict()), cpu).source())
    assert len(re.findall(instruction, compiled.hex(" "))) >= 16


@pytest.mark.usefixtures("graphs")
def test_a_checkpoint_is_quantised_once_and_again_when_it_changes(tmp_path, monkeypatch):
    pack_weights = Mock(wraps=int8_weights._pack_weights)
    monkeypatch.setattr(int8_weights, "_pack_weights", pack_weights)
    model = random_model()
    folder = tmp_path / "whisper"

    def logits():
        backend = Int8Whisper(WhisperCheckpoint.read(str(folder)), 2)
        backend.precompute_padding()
        return read(backend, encoded(backend, 70))

    model.save_pretrained(folder)
    first = logits()
    np.testing.assert_array_equal(logits(), first)
    assert pack_weights.call_count == 1
    model.model.decoder.layer_norm.bias += 1
    model.save_pretrained(folder)
    assert error(logits(), first) > 0.1


@pytest.mark.parametrize("tied", [True, False])
def test_int8_makes_the_same_of_a_pickle_as_of_safetensors(tied, tmp_path):
    model = random_model(tie_word_embeddings=tied)
    checkpoint = saved(model, tmp_path)

    def logits(backend):
        return read(backend, encoded(backend, 1500))

    from_safetensors = logits(Int8Whisper(checkpoint, 2))
    assert error(from_safetensors, logits(TorchWhisper(checkpoint, FLOAT32_ON_CPU, THREADS))) < 0.06
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    np.testing.assert_array_equal(logits(Int8Whisper(checkpoint, 2)), from_safetensors)


def test_a_checkpoint_that_lacks_a_tensor_is_refused(tmp_path):
    model = random_model()
    model.model.decoder.layers[1].fc1.bias = None
    with pytest.raises(ConfigError, match=r"lacks 1 weights.*layers\.1\.fc1\.bias"):
        Int8Whisper(saved(model, tmp_path), 2)


@pytest.mark.usefixtures("graphs")
def test_int8_starts_and_times_words_without_torch_or_transformers(tmp_path):
    trial.write(tmp_path, tiny=True)
    program = f"""
import sys
from omni_serve.models.whisper.engine import Whisper
from tests.models.driving import build, drive
engine = build(Whisper, {str(tmp_path)!r}, dtype="auto", devices="cpu")
(run,) = drive(engine, [[{{"file": open({str(trial.SPEECH)!r}, "rb").read(), "words": True}}]])
print(engine.dtype, run.finish_reason, "torch" in sys.modules, "transformers" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["int8", "stop", "False", "False"]


def test_a_tokenizer_is_read_from_the_older_files_too(tmp_path):
    trial.write(tmp_path, tiny=True)
    checkpoint = WhisperCheckpoint.read(str(tmp_path))
    tokenizer = checkpoint.tokenizer()
    tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    text = " Gr\u00fc\u00dfe"
    expected = tokenizer.encode(text, add_special_tokens=False).ids
    assert checkpoint.tokenizer().encode(text, add_special_tokens=False).ids == expected


def test_the_default_sizes_and_the_names_of_languages_are_those_of_transformers():
    assert DEFAULT_SIZES.items() <= WhisperConfig().to_dict().items()
    assert LANGUAGE_NAMES == LANGUAGES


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
        ({"num_hidden_layers": 1}, "num_hidden_layers is 1"),
        ({"use_rope": True}, "the key use_rope"),
    ],
)
def test_a_model_that_the_kernel_would_misread_is_declined(change, reason):
    assert read_sizes(config().to_dict()).head_dim == 32
    with pytest.raises(UnsupportedModel, match=reason):
        read_sizes(config().to_dict() | change)


@pytest.mark.parametrize(
    ("change", "preprocessor", "dtype", "reason"),
    [
        ({"is_causal": False}, {}, "float32", "must be causal"),
        ({"max_source_positions": 500}, {}, "auto", "windows of 10 s"),
        ({}, {"hop_length": 80}, "auto", "hop_length 80"),
        ({"activation_function": "relu"}, {}, "int8", "int8 is not possible here: its activation"),
    ],
)
def test_a_checkpoint_that_would_be_transcribed_wrongly_is_refused(
    change, preprocessor, dtype, reason, tmp_path
):
    config(**change).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    with pytest.raises(ConfigError, match=reason):
        build(Whisper, str(tmp_path), dtype=dtype, devices="cpu")

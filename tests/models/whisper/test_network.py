"""Both networks on small random weights."""

import numpy as np
import pytest
import torch
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

from omni_serve.generation.torch.placement import use_threads
from omni_serve.models.whisper.int8_network import Int8Network, fits
from omni_serve.models.whisper.network import LOUDEST, Reading
from omni_serve.models.whisper.pauses import FRAME, RATE
from omni_serve.models.whisper.torch_network import TorchNetwork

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


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(config()).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 1:  # Biases and gains begin as zeros and ones.
            weight += torch.randn_like(weight) / 5
    return model


@pytest.fixture(scope="module")
def networks(model):
    made = [kind(model, EXTRACTOR.mel_filters) for kind in (TorchNetwork, Int8Network)]
    for network in made:
        network.remember_padding()
    return made


def encoded(network, *lengths):
    windows = [network.window(sound(rows), rows) for rows in lengths]
    while not windows[0].memories:
        network.encode(windows)
    return windows


def read(network, windows):
    """[windows, feeds, vocabulary]"""
    readings = [Reading(window) for window in windows]
    steps = [network.decode(readings, [TOKENS[a:b]] * len(readings)) for a, b in FEEDS]
    return np.stack(steps, axis=1)


def error(made, wanted):
    return float(np.std(np.asarray(made - wanted)) / np.std(np.asarray(wanted)))


def test_a_whole_window_in_float32_gives_the_logits_of_transformers(model, networks):
    mel = EXTRACTOR(sound(1500), sampling_rate=RATE, return_tensors="pt").input_features
    mel = mel - mel.max() + (LOUDEST + 4) / 4
    expected = model(mel, decoder_input_ids=torch.tensor([TOKENS])).logits[0]
    (logits,) = read(networks[0], encoded(networks[0], 1500))
    np.testing.assert_allclose(logits, expected[[end - 1 for _, end in FEEDS]], atol=2e-3)


@pytest.mark.parametrize("rows", [7, 112, 203, 1498, 1500])
def test_int8_is_near_float32_in_its_logits_and_in_where_it_looks(networks, rows):
    logits, looks = [], []
    for network in networks:
        (window,) = encoded(network, rows)
        logits.append(read(network, [window, window.only(2, 5)]))
        network.decode([reading := Reading(window, looks=[])], [TOKENS[:9]])
        looks.append(torch.stack(reading.looks))
    assert error(logits[1], logits[0]) < 0.06 and error(looks[1], looks[0]) < 0.1


def test_neither_others_nor_threads_change_a_bit_of_int8(networks):
    network, threads = networks[1], torch.get_num_threads()
    together = read(network, encoded(network, 70, 203, 21))
    use_threads(1)
    alone = [read(network, encoded(network, rows))[0] for rows in (70, 203, 21)]
    use_threads(threads)
    np.testing.assert_array_equal(together, alone)


def test_int8_reads_no_further_than_the_context(networks):
    reading = Reading(*encoded(networks[1], 7))
    with pytest.raises(IndexError):
        networks[1].decode([reading], [[5] * (networks[1].context + 1)])


@pytest.mark.parametrize(
    "change", [{"d_model": 96}, {"decoder_ffn_dim": 128}, {"encoder_attention_heads": 4}]
)
def test_sizes_that_the_kernels_would_misread_are_told(change):
    assert fits(config()) and not fits(config(**change))

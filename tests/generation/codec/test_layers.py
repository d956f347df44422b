"""The streaming layers, against torch's own and against the whole decode of a tiny Mimi."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers.models.mimi import modeling_mimi as mimi

from omni_serve.errors import PayloadError
from omni_serve.generation.codec.decoder import CodecRunner, CodecStream, StreamingDecoder
from omni_serve.generation.codec.layers import (
    FrameBatch,
    StatePool,
    StreamingConv1d,
    StreamingConvTranspose1d,
    StreamingSequential,
)
from omni_serve.generation.codec.vocoder import CodecVocoder
from omni_serve.models.codec_lm.mimi import decoding_module, latent_layers, sample_layers
from tests.models.driving import build, drive

CODES = np.random.default_rng(0).integers(0, 16, (3, 20, 4))
FRAME = 2 * 6 * 5 * 4


def tiny_mimi():
    """Its window of 7 steps ends within a frame, which has 2, and two heads share each key."""
    torch.manual_seed(0)
    config = transformers.MimiConfig(
        sampling_rate=3000,
        upsampling_ratios=[6, 5, 4],
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=4,
        sliding_window=7,
        layer_scale_initial_scale=1.0,
        num_filters=4,
        num_residual_layers=2,
        upsample_groups=16,
        codebook_size=16,
        codebook_dim=8,
        vector_quantization_hidden_dimension=8,
        num_quantizers=4,
    )
    model = transformers.MimiModel(config).eval().requires_grad_(False)
    for name, weight in model.state_dict().items():
        if name.endswith(("embed_sum", "conv.bias", "proj.weight")):
            weight.normal_(std=0.3)
    last = decoding_module(model, mimi.MimiDecoder).layers[-1]
    last.conv.weight /= 20  # to the loudness of real audio
    return model


class Dequantize(nn.Module):
    def __init__(self, quantizer):
        super().__init__()
        self.quantizer = quantizer

    def forward(self, codes):
        return self.quantizer.decode(codes.mT).mT


def streaming_mimi(model, continuous=False):
    """With `continuous`, it takes latents, as a codec without a quantizer does."""
    layers = [] if continuous else [Dequantize(model.quantizer)]
    return StreamingDecoder(
        StreamingSequential(*layers, *latent_layers(model)),
        StreamingSequential(*sample_layers(model)),
        sample_rate=model.config.sampling_rate,
        frame_size=model.config.hidden_size if continuous else model.config.num_quantizers,
        codebook_size=None if continuous else model.config.codebook_size,
    )


@pytest.fixture(scope="module")
def model():
    return tiny_mimi()


@pytest.fixture(scope="module")
def whole(model):
    samples = model.decode(torch.from_numpy(CODES).mT).audio_values[:, 0].numpy()
    assert samples.shape == (3, 20 * FRAME)
    assert np.abs(samples[0] - samples[1]).mean() > 0.1
    return samples


@pytest.mark.parametrize(("continuous", "graphs"), [(False, False), (False, True), (True, True)])
def test_mimi_built_from_the_layers_equals_its_whole_decode(model, whole, continuous, graphs):
    """Three streams, cut anywhere, pass through two slots that begin full of NaN."""
    runner = CodecRunner(streaming_mimi(model, continuous), 2, 6, graphs)
    for buffer in runner.pool.buffers.values():
        buffer.fill_(torch.nan)
    frames = model.quantizer.decode(torch.from_numpy(CODES).mT).mT.numpy() if continuous else CODES
    turn = st.dictionaries(st.integers(0, 2), st.integers(1, 9), min_size=1, max_size=2)

    @settings(max_examples=8, deadline=None, derandomize=True)
    @given(st.lists(turn, min_size=4, max_size=8))
    def check(turns):
        streams = [CodecStream() for _ in frames]
        for counts in [*turns, {0: 20, 1: 20}, {2: 20}]:
            starts = {i: streams[i].num_frames for i in counts if streams[i].num_frames < 20}
            if not starts:
                continue
            chunks = [frames[i, start : start + counts[i]] for i, start in starts.items()]
            decoded = runner.decode([streams[i] for i in starts], chunks)
            for (i, start), samples in zip(starts.items(), decoded, strict=True):
                expected = whole[i, start * FRAME : streams[i].num_frames * FRAME]
                np.testing.assert_allclose(samples, expected, atol=1e-4)

    check()


class MimiVocoder(CodecVocoder):
    def load_decoder(self):
        return streaming_mimi(tiny_mimi())


def test_a_vocoder_states_its_own_rate_and_goes_on_from_a_reference(whole):
    engine = build(MimiVocoder, "none")
    for buffer in engine.runner.pool.buffers.values():
        buffer.fill_(torch.nan)
    assert engine.decoder.context_frames == 5
    (run,) = drive(engine, [[{"reference": CODES[0, :15], "codes": CODES[0, 15:]}]])
    (chunk,) = run.chunks
    assert chunk["sample_rate"] == 3000
    np.testing.assert_allclose(chunk["audio"], whole[0, 15 * FRAME :], atol=1e-4)


def test_attention_over_several_steps_a_frame_reads_no_value_on_the_host():
    """Meta tensors have no values, so whatever a CUDA graph cannot capture would raise."""
    runner = CodecRunner(streaming_mimi(tiny_mimi().to("meta"), continuous=True), 2, 8, True)
    addresses = torch.empty(8, 2, dtype=torch.long, device="meta")
    assert runner.forward(addresses, torch.empty(8, 16, device="meta")).shape == (8, FRAME)


@pytest.mark.parametrize("frames", [np.full((1, 16), np.nan), np.zeros((1, 15)), np.zeros(16)])
def test_latents_of_the_wrong_size_or_not_finite_are_refused(model, frames):
    with pytest.raises(PayloadError, match="must be 16 finite numbers"):
        streaming_mimi(model, continuous=True).validate(frames)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    transposed=st.booleans(),
    taps=st.integers(1, 4),
    spacing=st.integers(1, 3),
    groups=st.sampled_from([1, 2, 4]),
    bias=st.booleans(),
    steps=st.sampled_from([1, 3, 40]),
    cut=st.integers(1, 4),
)
def test_a_streamed_convolution_equals_torchs(transposed, taps, spacing, groups, bias, steps, cut):
    torch.manual_seed(0)
    signal = torch.randn(4, 5 * steps)
    with torch.no_grad():
        if transposed:
            conv = nn.ConvTranspose1d(4, 8, taps * spacing, spacing, groups=groups, bias=bias)
            layer = StreamingConvTranspose1d(conv)
            expected = conv(signal)[:, : 5 * steps * spacing]
        else:
            conv = nn.Conv1d(4, 8, taps, dilation=spacing, groups=groups, bias=bias)
            layer = StreamingConv1d(conv)
            expected = conv(nn.functional.pad(signal, ((taps - 1) * spacing, 0)))
        pool, frames, pieces = StatePool(layer, 1), signal.T.reshape(5, steps, 4), []
        for positions in torch.arange(5).tensor_split([cut]):
            batch = FrameBatch(pool, torch.zeros_like(positions), positions)
            pieces.append(layer(frames[positions], batch))
    torch.testing.assert_close(torch.cat(pieces).flatten(0, 1), expected.T)


@pytest.mark.parametrize(
    ("streamed", "conv"),
    [
        (StreamingConv1d, nn.Conv1d(1, 1, 3, stride=2)),
        (StreamingConv1d, nn.Conv1d(1, 1, 3, padding=1)),
        (StreamingConvTranspose1d, nn.ConvTranspose1d(1, 1, 3, stride=2)),
        (StreamingConvTranspose1d, nn.ConvTranspose1d(1, 1, 4, stride=2, padding=1)),
        (StreamingConvTranspose1d, nn.ConvTranspose1d(1, 1, 4, stride=2, dilation=2)),
    ],
)
def test_a_convolution_that_would_come_out_wrong_is_refused(streamed, conv):
    with pytest.raises(ValueError, match="cannot stream"):
        streamed(conv)

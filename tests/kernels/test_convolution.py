import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_serve.kernels import convolution, convolution_kernel, int16
from omni_serve.kernels.convolution import Convolution, padded_channels
from omni_serve.kernels.processor import Processor
from omni_serve.kernels.tiles import Fourier, Winograd

LAYERS = [(Fourier(32, 11), True), (Fourier(16, 7), False), (Winograd(8, 3), True)]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from(LAYERS),
    st.integers(1, 7),
    st.integers(1, 60) | st.integers(1, 3000),
    st.integers(0, 40),
    st.integers(0, 2),
)
def test_a_convolution_gives_the_plain_sum_and_its_moments(layer, dilation, length, pad, others):
    (tiling, snake), random = layer, np.random.default_rng([dilation, length])

    def draw(*shape):
        return random.standard_normal(shape, np.float32)

    kernel, bias, alpha = draw(40, 20, tiling.taps) / 20, draw(40), draw(20)
    reach = dilation * (tiling.taps - 1)
    x, (scale, shift) = (
        draw(max(1, length + reach - 2 * pad), padded_channels(20)),
        draw(2, padded_channels(20)),
    )
    length = len(x) + 2 * pad - reach
    plus = list(draw(others, length, padded_channels(40)))
    convolve = Convolution(kernel, bias, tiling, pad, dilation, alpha if snake else None, 0.1)
    made = convolve(x, 1, scale, shift, plus)

    z = (x.astype(float) * scale + shift)[:, :20]
    z = z + np.sin(alpha * z) ** 2 / alpha if snake else np.maximum(z, z / 10)
    z = np.pad(z, [(pad, pad), (0, 0)])
    plain = sum(z[n * dilation :][:length] @ tap for n, tap in enumerate(kernel.T)) + bias
    plain += sum(other[:, :40] for other in plus)
    for ours, wanted in zip(made, (plain, plain.mean(axis=0), plain.var(axis=0)), strict=True):
        np.testing.assert_allclose(ours[..., :40], wanted, atol=5e-5, rtol=1e-5)
    for alone, shared in zip(made, convolve(x, 3, scale, shift, plus), strict=True):
        np.testing.assert_array_equal(alone, shared)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from(LAYERS), st.integers(1, 5), st.integers(1, 1500), st.integers(-6, 6))
def test_products_of_16_bits_stay_near_float32_at_any_loudness(layer, dilation, length, power):
    (tiling, _), random = layer, np.random.default_rng([dilation, length])
    kernel = random.standard_normal((40, 64, tiling.taps), np.float32)
    x = random.standard_normal((length, 64), np.float32) * np.float32(10.0**power)
    exact, fast = (
        Convolution(kernel, np.zeros(40), tiling, dilation * tiling.taps, dilation, exact=flag)
        for flag in (True, False)
    )
    wanted, made = exact(x).rows, fast(x).rows
    assert np.linalg.norm(made - wanted) < 3e-3 * np.linalg.norm(wanted)
    np.testing.assert_array_equal(made, fast(x, 3).rows)


def test_products_of_16_bits_do_not_overflow_where_a_row_equals_a_column():
    rows = np.zeros((5, 1024), np.float32)
    rows[0], rows[1], rows[2, 7], rows[3, :4] = 1, -1, 1, 1
    made = Convolution(rows[:, :, None], np.zeros(5), Winograd(1, 1), exact=False)(rows)
    np.testing.assert_allclose(made.rows[:, :5], rows @ rows.T, rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "features", "lanes", "opcode"),
    [
        ("haswell", "+avx2,+fma", 8, rb"\xc5.\xf5|\xc4..\xf5"),
        ("alderlake", "+avx2,+fma,+avxvnni", 8, rb"\xc4..\x53"),
        ("icelake-server", "+avx512f,+avx512vnni", 16, rb"\x62...\x53"),
        ("znver4", "+avx512f,+avx512vnni", 16, rb"\x62...\x53"),
    ],
)
def test_16_bit_products_compile_for_other_processors(name, features, lanes, opcode, monkeypatch):
    monkeypatch.setattr(convolution_kernel, "LANES", lanes)
    monkeypatch.setattr(convolution_kernel, "PANEL", 2 * lanes)
    processor = Processor("x86_64-unknown-linux-gnu", name, tuple(features.split(",")))
    source = convolution_kernel.ConvolutionKernel(
        64, 64, Winograd(1, 1), False, int16.instruction(processor)
    ).source()
    assert len(re.findall(opcode, processor.compile(source), re.DOTALL)) >= 4 * 2 * (6 + 4 + 2)


def test_a_small_variance_survives_a_large_mean():
    x = np.random.default_rng(0).standard_normal((5000, padded_channels(20)), np.float32)
    kernel = np.full((40, 20, 7), 1e-3, np.float32)
    made = Convolution(kernel, np.zeros(40), Fourier(16, 7))(x, shift=1000.0)
    np.testing.assert_allclose(made.variance, made.rows.var(axis=0, dtype=float), rtol=1e-3)


def test_an_array_that_the_code_would_misread_is_refused():
    convolve = Convolution(np.ones((40, 20, 7), np.float32), np.zeros(40), Fourier(16, 7), pad=3)
    x = np.ones((50, padded_channels(20)), np.float32)
    for wrong in x[:, :20].copy(), x[::2], x.astype(float), np.asfortranarray(x):
        with pytest.raises(ValueError, match="contiguous float32"):
            convolve(wrong)
    with pytest.raises(ValueError, match="contiguous float32"):
        convolve(x, plus=[np.ones((49, padded_channels(40)), np.float32)])


def test_a_thread_that_fails_to_start_leaves_no_work_and_no_array_behind(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    convolve = Convolution(np.ones((40, 20, 7), np.float32), np.zeros(40), Fourier(16, 7))
    x = np.ones((3000, padded_channels(20)), np.float32)
    pool = ThreadPoolExecutor(1)
    monkeypatch.setattr(convolution, "_thread_pool", pool)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        rows = convolve(x, threads=3).rows
    np.testing.assert_array_equal(rows, convolve(x).rows)
    alive = weakref.ref(x)
    del x
    assert alive() is None

    rows[:] = 7
    pool.submit(int).result()  # The jobs that stayed in the queue run first.
    assert (rows == 7).all()


def test_no_item_is_started_after_an_interruption(monkeypatch):
    queued = []
    started = []

    def work(item):
        started.append(item)
        raise KeyboardInterrupt

    monkeypatch.setattr(convolution._thread_pool, "submit", lambda *job: queued.append(job))
    with pytest.raises(KeyboardInterrupt):
        convolution.parallel_for_each(work, range(5), threads=2)
    ((function, argument),) = queued
    function(argument)
    assert started == [0]

import ctypes
import math
import mmap
import pickle
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_serve.kernels import (
    convolution,
    convolution_chain,
    convolution_kernel,
    int16,
    mono_convolution,
)
from omni_serve.kernels.convolution import Convolution, padded_channels
from omni_serve.kernels.convolution_chain import ConvolutionChain, Step
from omni_serve.kernels.mono_convolution import MonoConvolution
from omni_serve.kernels.processor import Processor
from omni_serve.kernels.tiles import Direct, Fourier, Winograd

LAYERS = [
    (Fourier(32, 11), True),
    (Fourier(16, 7), False),
    (Winograd(8, 3), True),
    (Direct(5), False),
]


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
    shape = (64, 64, "leaky_relu", int16.instruction(processor))
    tiled = convolution_kernel.TiledKernel(*shape, Winograd(1, 1))
    direct = convolution_kernel.DirectKernel(*shape, Direct(3))
    for kernel, rows in (tiled, 6 + 4 + 2), (direct, 6):
        found = re.findall(opcode, processor.compile(kernel.source()), re.DOTALL)
        assert len(found) >= 4 * 2 * rows


def test_the_plain_sum_and_the_gate_compile_for_arm(monkeypatch):
    monkeypatch.setattr(convolution_kernel, "LANES", 8)
    monkeypatch.setattr(convolution_kernel, "PANEL", 16)
    processor = Processor("aarch64-unknown-linux-gnu", "neoverse-n1", ("+neon",))
    kernel = convolution_kernel.DirectKernel(
        32, 32, "gate", int16.instruction(processor), Direct(3)
    )
    assert processor.compile(kernel.source()).startswith(b"\x7fELF")


def test_a_gate_multiplies_the_tanh_of_one_half_by_the_sigmoid_of_the_other():
    size = padded_channels(20)
    loudness = np.logspace(-3, 3, 50, dtype=np.float32)[:, None]
    x = np.random.default_rng(0).standard_normal((50, 2 * size), np.float32) * loudness
    gate = Convolution(np.eye(size)[:, :, None], np.zeros(size), Direct(1), gated=True)
    wanted = np.tanh(x[:, :size]) * (1 + np.tanh(x[:, size:] / 2)) / 2
    np.testing.assert_allclose(gate.apply(x), wanted, atol=5e-6)


def test_a_pickled_convolution_gives_the_same_rows_and_adds_one_row_to_all():
    random = np.random.default_rng(0)
    kernel = random.standard_normal((40, 64, 5), np.float32)
    convolve = Convolution(kernel, np.zeros(40), Direct(5), exact=False)
    x = random.standard_normal((500, 64), np.float32)
    row = random.standard_normal(padded_channels(40), np.float32)
    made = pickle.loads(pickle.dumps(convolve)).apply(x, 3, plus=[row])
    np.testing.assert_array_equal(made, convolve(x).rows + row)


def guarded(shape, at_end):
    """Zeros that end, or else begin, at a page that may be neither read nor written."""
    page = mmap.PAGESIZE
    size = 4 * math.prod(shape)
    inner = math.ceil(size / page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for guard in memory.ctypes.data, memory.ctypes.data + page + inner:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    start = page + inner - size if at_end else page
    return memory[start : start + size].view(np.float32).reshape(shape)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    ("tiling", "gated"),
    [(Fourier(16, 7), False), (Winograd(1, 1), False), (Direct(5), False), (Direct(1), True)],
)
def test_no_shape_reaches_beyond_its_arrays(tiling, gated, exact, monkeypatch):
    """A stray read or write ends the process with a segmentation fault."""
    random = np.random.default_rng(0)

    def draw(*shape):
        array = guarded(shape, at_end)
        array[:] = random.standard_normal(shape)
        return array

    def guarded_copy(array):
        copy = guarded(array.shape, at_end)
        copy[:] = array
        return copy

    for case in range(60):
        at_end = case % 2
        dilation = int(random.choice([1, 2, 3, 7, 12, 29, 30]))
        reach = dilation * (tiling.taps - 1)
        pad = int(random.choice([0, 1, reach // 2, reach + 200]))
        length = int(random.choice([1, 2, 5, 7, 191, 192, 193, random.integers(1, 4000)]))
        kernel = draw(40, 20, tiling.taps)
        convolve = Convolution(kernel, draw(40), tiling, pad, dilation, exact=exact, gated=gated)
        x = draw(max(1, length + reach - 2 * pad), convolve.block.x_channels)
        length = len(x) + 2 * pad - reach
        plus = [draw(length, padded_channels(40)), draw(padded_channels(40))][: case % 3]
        wanted = convolve(x, plus=plus).rows

        for name in "_weights", "_bias", "_activation", "_zero_row":
            setattr(convolve, name, guarded_copy(getattr(convolve, name)))
        convolve._bind()
        scratch = guarded((convolve.block.scratch_floats,), at_end)
        y = guarded(wanted.shape, at_end)
        with monkeypatch.context() as patch:
            patch.setattr(convolution, "aligned_empty_floats", Mock(return_value=y))
            address = Mock(return_value=scratch.ctypes.data)
            patch.setattr(convolution, "thread_scratch_address", address)
            np.testing.assert_array_equal(convolve.apply(x, plus=plus), wanted)
            np.testing.assert_array_equal(convolve(x, plus=plus).rows, wanted)


def chain_of_three(random):
    def draw(outputs, inputs, tiling, dilation):
        kernel = random.standard_normal((outputs, inputs, tiling.taps), np.float32) / 20
        pad = dilation * (tiling.taps // 2)
        return Convolution(kernel, kernel[:, 0, 0], tiling, pad, dilation, slope=0.1, exact=False)

    return [
        Step(draw(40, 20, Direct(5), 3), "x", "total", ("row",)),
        Step(draw(40, 20, Fourier(16, 7), 12), "x", "total", ("total",)),
        Step(draw(20, 40, Winograd(8, 3), 1), "total", "x", ("x", "x")),
    ]


@pytest.mark.parametrize("length", [1, 2, 119, 121, 192, 193, 2999])
@pytest.mark.parametrize("at_end", [True, False])
def test_a_chain_gives_what_its_steps_give_and_stays_in_its_arrays(length, at_end, monkeypatch):
    random = np.random.default_rng(length)
    steps = chain_of_three(random)
    chain = pickle.loads(pickle.dumps(ConvolutionChain(steps)))
    inputs = {
        "x": guarded((length, padded_channels(20)), at_end),
        "row": guarded((padded_channels(40),), at_end),
    }
    for signal in inputs.values():
        signal[:] = random.standard_normal(signal.shape)
    wanted = {name: signal.copy() for name, signal in inputs.items()}
    for convolve, source, target, plus in steps:
        wanted[target] = convolve(wanted[source], plus=[wanted[name] for name in plus]).rows

    np.testing.assert_equal(chain.apply(inputs, threads=2), wanted)
    scratch = guarded((chain._scratch_floats,), at_end)
    monkeypatch.setattr(convolution_chain, "thread_scratch_address", lambda _: scratch.ctypes.data)
    monkeypatch.setattr(
        convolution_chain, "aligned_empty_floats", lambda *shape: guarded(shape, at_end)
    )
    np.testing.assert_equal(chain.apply(inputs), wanted)


def test_a_chain_refuses_steps_and_signals_that_the_code_would_misread():
    first, second, third = chain_of_three(np.random.default_rng(0))
    shortening = Convolution(np.ones((40, 20, 5), np.float32), np.zeros(40), Direct(5))
    for wrong in (
        first._replace(convolution=shortening),
        second._replace(source="total"),
        third._replace(plus=("x", "x", "x")),
        third._replace(plus=("total",)),
    ):
        with pytest.raises(ValueError, match="signal"):
            ConvolutionChain([first, wrong])

    x = np.ones((50, padded_channels(20)), np.float32)
    wide = np.ones((50, padded_channels(40)), np.float32)
    with pytest.raises(ValueError, match="expected the signals"):
        ConvolutionChain([second]).apply({"x": x})
    for total in wide[0], wide[1:], x:
        with pytest.raises(ValueError, match="contiguous float32"):
            ConvolutionChain([second]).apply({"x": x, "total": total})


@pytest.mark.parametrize(("channels", "taps"), [(32, 7), (40, 1), (8, 3)])
def test_a_convolution_to_one_channel_gives_the_plain_sum_and_stays_in_its_input(channels, taps):
    random = np.random.default_rng(0)
    kernel = random.standard_normal((channels, taps), np.float32)
    convolve = MonoConvolution(kernel, bias=0.5, slope=0.01)
    for length in 1, 2, 6, 7, 8, 1001:
        x = guarded((length, padded_channels(channels)), at_end=length % 2)
        x[:] = random.standard_normal(x.shape)
        z = np.pad(np.maximum(x, x / 100)[:, :channels], [(taps // 2, taps // 2), (0, 0)])
        plain = 0.5 + sum(z[n:][:length] @ tap for n, tap in enumerate(kernel.T.astype(float)))
        np.testing.assert_allclose(convolve.apply(x), plain, atol=5e-5)


def test_the_chain_and_the_convolution_to_one_channel_compile_for_arm(monkeypatch):
    monkeypatch.setattr(mono_convolution, "LANES", 8)
    processor = Processor("aarch64-unknown-linux-gnu", "neoverse-n1", ("+neon",))
    for source in convolution_chain.source(), mono_convolution.source(7, 32, 0.01):
        assert processor.compile(source).startswith(b"\x7fELF")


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

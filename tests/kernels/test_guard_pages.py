"""The int8 kernels on odd shapes, with every array beside a page that may not be touched.

A kernel that reads or writes past either end of an array ends the test run with a segmentation
fault, and pytest prints where.
"""

import ctypes
import mmap
import random
from dataclasses import replace

import numpy as np
import pytest

from omni_serve.kernels.int8 import kv_cache, launcher
from omni_serve.kernels.int8.target import Int8Target
from omni_serve.kernels.llama import decoder as llama_decoder
from omni_serve.kernels.llama.decoder import DecoderInput
from omni_serve.models.whisper import int8_weights
from omni_serve.models.whisper.int8 import Int8Whisper
from omni_serve.models.whisper.model import DecoderCall, DecoderState
from tests.kernels.tiny_models import load, random_model
from tests.models.whisper import test_backends as whisper

pytestmark = pytest.mark.usefixtures("graphs")

mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
NO_ACCESS = 0


class GuardedMemory:
    """Puts every array that a kernel is given against a guard page, at its start or at its end."""

    def __init__(self, monkeypatch, at_end):
        self.at_end = at_end
        for module in (launcher, kv_cache, llama_decoder, int8_weights):
            monkeypatch.setattr(module, "aligned_zeros", self.zeros)
        run = launcher.KernelLauncher.run
        add = kv_cache.SlotMapping.add

        def run_on_copies(kernel, arguments, query_rows, threads):
            arrays = {name: a for name, a in arguments.items() if isinstance(a, np.ndarray)}
            copies = {name: self.copy(array) for name, array in arrays.items()}
            run(kernel, {**arguments, **copies}, query_rows, threads)
            for name, array in arrays.items():
                array[...] = copies[name]
            kernel._workspace.clear()  # The room that a larger pass left would hide a fault.

        def add_with_copy_of_bias(slots, blocks, positions, bias=None):
            add(slots, blocks, positions, None if bias is None else self.copy(bias))

        monkeypatch.setattr(launcher.KernelLauncher, "run", run_on_copies)
        monkeypatch.setattr(kv_cache.SlotMapping, "add", add_with_copy_of_bias)

    def zeros(self, num_bytes):
        page = mmap.PAGESIZE
        usable = num_bytes + -num_bytes % page
        memory = np.frombuffer(mmap.mmap(-1, usable + 2 * page), np.uint8)
        for guard in (0, page + usable):
            assert mprotect(memory.ctypes.data + guard, page, NO_ACCESS) == 0
        start = page + usable - num_bytes if self.at_end else page
        return memory[start : start + num_bytes]

    def copy(self, array):
        copy = self.zeros(array.nbytes).view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy


def assert_same_beside_guards(compute):
    expected = compute()
    assert np.isfinite(expected).all()
    for at_end in (True, False):
        with pytest.MonkeyPatch.context() as monkeypatch:
            GuardedMemory(monkeypatch, at_end)
            np.testing.assert_array_equal(compute(), expected)


@pytest.fixture(params=["host", "avx2"])
def target(request, monkeypatch):
    """Tiles have other shapes with AVX2's registers than with AVX-512's."""
    host = Int8Target.host()
    if request.param == "avx2" and "+avx2" in host.features:
        avx2 = replace(host, name="haswell", features=("+avx2", "+fma", "+f16c"))
        monkeypatch.setattr(Int8Target, "host", lambda: avx2)
    return request.param


@pytest.mark.parametrize("seed", range(2))
def test_a_decoder_stays_within_its_arrays(seed, target, tmp_path, monkeypatch):
    monkeypatch.setattr(kv_cache, "_SPARE_POSITIONS", 0)
    draw = random.Random(f"{seed} {target}")
    num_kv_heads = draw.randint(1, 3)
    num_heads = num_kv_heads * draw.choice([1, 2, 5, 7, 13])
    context = draw.randint(70, 130)
    model = random_model(
        draw.choice(["llama", "qwen3"]),
        vocab_size=draw.randint(3, 300),
        hidden_size=num_heads * draw.randint(3, 11),
        intermediate_size=draw.randint(1, 700),
        num_attention_heads=num_heads,
        num_key_value_heads=num_kv_heads,
        head_dim=16 * draw.randint(1, 8),
        max_position_embeddings=context,
    )
    model.save_pretrained(tmp_path)

    def fill_the_context():
        draw = random.Random(seed)
        decoder = load(tmp_path)
        caches = [decoder.new_cache() for _ in range(7)]
        logits = []
        while caches:
            batch = []
            for cache in draw.sample(caches, draw.randint(1, len(caches))):
                count = min(draw.choice([1, 1, 2, 3, 13, 31]), context - cache.length)
                batch.append(DecoderInput(cache, [2] * count, draw.randint(0, count)))
            logits.append(decoder.forward(batch, threads=draw.randint(1, 2)).logits)
            caches = [cache for cache in caches if cache.length < context]
        return np.concatenate(logits)

    assert_same_beside_guards(fill_the_context)


def test_whisper_stays_within_its_arrays(target, tmp_path):
    draw = random.Random(target)
    num_heads = draw.choice([2, 4, 12])
    ffn_dim = 64 * draw.randint(1, 5)
    model = whisper.random_model(
        vocab_size=draw.randint(6, 300),
        pad_token_id=0,
        d_model=192,
        encoder_attention_heads=num_heads,
        decoder_attention_heads=num_heads,
        encoder_ffn_dim=ffn_dim,
        decoder_ffn_dim=ffn_dim,
        decoder_layers=draw.randint(1, 3),
        max_target_positions=draw.randint(100, 130),
    )
    rows = [3, draw.randint(8, 400), 1498]

    def encode_and_fill_the_context():
        # With the files saved anew, the padding is encoded and not read from the disk cache.
        backend = Int8Whisper(whisper.saved(model, tmp_path), threads=2)
        backend.precompute_padding()
        states = [DecoderState(window) for window in whisper.encoded(backend, *rows)]
        logits = []
        for count in (1, 5, backend.max_tokens - 7, 1):
            logits.append(backend.decode([DecoderCall(state, [5] * count) for state in states]))
        return np.concatenate(logits)

    assert_same_beside_guards(encode_and_fill_the_context)

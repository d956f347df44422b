import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from omni_serve.kernels.code import I8, I32, Code
from omni_serve.kernels.int8 import quantize
from omni_serve.kernels.int8.target import Int8Target
from omni_serve.kernels.llama.config import DecoderConfig
from omni_serve.kernels.llama.decoder import DecoderInput
from omni_serve.kernels.llama.kernel import LlamaKernel
from omni_serve.kernels.llama.weights import DecoderLayout
from omni_serve.models.causal_lm.engine import CausalLM
from tests.kernels.tiny_models import load, tiny
from tests.models.driving import build, drive

pytestmark = pytest.mark.usefixtures("graphs")


@pytest.mark.parametrize("products", ["portable", "avx2", "avxvnni", "avx512vnni", "dotprod"])
def test_every_kind_of_product_gives_the_same_logits_at_the_bounds(products, tmp_path, monkeypatch):
    """Rows of the head that equal a state make every group's sum as large as it can be."""
    if products == "avx2" and "+avx2" not in Int8Target.host().features:
        pytest.skip("AVX2's instructions are run, not emulated")
    model, _ = tiny("llama", tmp_path, tie_word_embeddings=True)
    for name, weight in model.named_parameters():
        if "norm" in name or "o_proj" in name or "down_proj" in name:
            weight.data.fill_(float("norm" in name))
    embeddings = model.model.embed_tokens.weight.data
    embeddings[:96], embeddings[96:192] = torch.eye(96), -torch.eye(96) - torch.eye(96).roll(1, 1)
    model.save_pretrained(tmp_path)

    def logits():
        decoder = load(tmp_path)
        return decoder.forward([DecoderInput(decoder.new_cache(), [n]) for n in range(199)]).logits

    own, here, external = logits(), Int8Target.host(), Code.external

    def emulated(code, name, result, *operands):
        """As the manuals define these instructions."""
        if not (how := "zext" if "vpdpbusd" in name else "sext" if "sdot" in name else ""):
            return external(code, name, result, *operands)
        total, a, b = operands
        a, b = (one.bitcast(I8, 4 * total.lanes) for one in (a, b))
        each = a.convert(I32, how) * b.convert(I32, "sext")
        return sum((each.shuffle(range(n, each.lanes, 4)) for n in range(4)), total)

    monkeypatch.setattr(Code, "external", emulated)
    monkeypatch.setattr(Int8Target, "dot_product", products)
    monkeypatch.setattr(Int8Target, "attention_tile_rows", 12)
    other = replace(here, features=here.features[::-1])  # for a key of its own
    monkeypatch.setattr(Int8Target, "host", lambda: other)
    np.testing.assert_array_equal(own, logits())


def test_weights_keep_their_bounds():
    matrix = np.random.default_rng(0).normal(size=(48, 128)).astype(np.float32)
    matrix[0], matrix[1], matrix[2] = 1, 0, np.arange(128) == 3
    signed = quantize.quantize_weights(matrix)[0].astype(int)
    assert np.abs(signed).max() == quantize.MAX_WEIGHT
    assert (
        np.square(signed.reshape(-1, 4, 2, 2)).sum(axis=(1, 3)).max() <= quantize.MAX_WEIGHT_NORM**2
    )


@pytest.mark.parametrize(
    ("triple", "name", "features", "instruction"),
    [
        ("x86_64-linux-gnu", "znver4", "+avx2 +avx512f +avx512vnni +f16c", "62 .. .. 4. 50"),
        ("x86_64-linux-gnu", "alderlake", "+avx2 +avxvnni +f16c", "c4 .. .[5d] 50"),
        ("aarch64-linux-gnu", "neoverse-n1", "+dotprod", ".. 9[4-7] [89]. 4e"),
    ],
)
def test_other_processors_get_their_dot_product(triple, name, features, instruction):
    cpu = Int8Target(triple, name, tuple(features.split()))
    layout = DecoderLayout(DecoderConfig(96, 128, 2, 6, 2, 16, 256, 5e5, 1e-5), 1, 200, 0)
    compiled = cpu.compile(LlamaKernel(layout, cpu).source())
    assert len(re.findall(instruction, compiled.hex(" "))) >= 16


@pytest.mark.models
def test_a_reply_is_the_same_alone_and_when_a_crowd_cuts_its_prompt():
    settings = {"dtype": "int8", "max_batch_tokens": 16, "sampling": {"max_tokens": 16}}
    engine = build(CausalLM, CausalLM.default_model, devices="cpu", **settings)
    topics = (
        "rain",
        "old ships",
        "the moon",
        "how bread is made",
        "bees",
        "why owls hunt at night",
    )
    inputs = [[{"messages": [{"role": "user", "content": f"Tell me of {t}."}]}] for t in topics]
    together = [run.text for run in drive(engine, inputs, seed=3)]
    assert all(together)
    assert [drive(engine, [one], seed=3)[0].text for one in inputs] == together


@pytest.mark.models
def test_the_default_thinker_answers_without_importing_torch():
    code = """
import sys
from omni_serve.models.causal_lm.engine import CausalLM
from tests.models.driving import build, drive
greedy = {"temperature": 0, "max_tokens": 12}
engine = build(CausalLM, CausalLM.default_model, dtype="auto", devices="cpu", sampling=greedy)
messages = [{"role": "user", "content": "What is the capital of France?"}]
print(drive(engine, [[{"messages": messages}]])[0].text, "torch" in sys.modules)
"""
    said = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2])
    assert b"Paris" in said and said.split()[-1] == b"False"

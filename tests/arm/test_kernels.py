"""The int8 and convolution kernels, compiled and run on ARM, give what they give on x86."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from omni_serve.kernels.llama.config import DecoderConfig
from tests.arm.machines import (
    ARM_CPUS,
    WITH_DOT_PRODUCTS,
    WITHOUT_DOT_PRODUCTS,
    needs_arm,
    relative_error,
    run_python,
)

pytestmark = needs_arm

CONFIG = {
    "model_type": "llama",
    "vocab_size": 200,
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": True,
}
"""It leaves nothing to transformers' defaults, whose import would take minutes on ARM."""


def write_checkpoint(folder):
    shapes = DecoderConfig.from_dict(CONFIG).tensor_shapes("model.")
    shapes["model.embed_tokens.weight"] = (CONFIG["vocab_size"], CONFIG["hidden_size"])
    random = np.random.default_rng(0)
    tensors = {}
    for name, shape in shapes.items():
        tensors[name] = random.standard_normal(shape, np.float32) / 10 + ("norm" in name)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    write_checkpoint(folder)
    by_cpu = {}
    for cpu in ["x86", *ARM_CPUS]:
        path = folder / f"{cpu}.npz"
        run_python(cpu, "-m", "tests.arm.kernel_results", folder, path)
        with np.load(path) as arrays:
            by_cpu[cpu] = dict(arrays)
    return by_cpu


def test_dot_products_are_used_where_the_processor_has_them(results):
    assert results[WITH_DOT_PRODUCTS]["products"] == "dotprod"
    assert results[WITHOUT_DOT_PRODUCTS]["products"] == "portable"


@pytest.mark.parametrize("cpu", ARM_CPUS)
def test_the_int8_decoder_gives_the_logits_of_x86(results, cpu):
    np.testing.assert_array_equal(results[cpu]["logits_together"], results[cpu]["logits_alone"])
    # NumPy quantises the weights, and may round a few of them the other way on another processor.
    expected = results["x86"]["logits_alone"]
    assert relative_error(results[cpu]["logits_alone"], expected) < 0.01


@pytest.mark.parametrize("cpu", ARM_CPUS)
@pytest.mark.parametrize("activation", ["snake", "leaky_relu", "gate", "elu"])
def test_a_convolution_gives_the_rows_and_moments_of_x86(results, cpu, activation):
    np.testing.assert_allclose(results[cpu][activation], results["x86"][activation], atol=2e-5)

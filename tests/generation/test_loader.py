"""Thinkers and outside talkers get their runners by the same rules."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from omni_serve import TokenEngine
from omni_serve.errors import ConfigError
from omni_serve.generation.int8.runner import Int8Runner
from omni_serve.generation.torch import decode_graphs
from omni_serve.generation.torch.graphs import Graphs
from omni_serve.generation.torch.runner import PackedRunner
from omni_serve.kernels.llama import causal_lm
from omni_serve.models.causal_lm.engine import CausalLM
from omni_serve.payload import per_request
from tests.models.capture import FakeCuda
from tests.models.causal_lm.test_causal_lm import EXPERTS, GREEDY, PROMPTS, generate, save, tokens
from tests.models.driving import build, drive

INPUTS = tokens(PROMPTS)


class CodecLM(TokenEngine):
    outputs = {"token_ids": per_request()}

    def prompt(self, payload, request):
        return payload["prompt_token_ids"]

    def chunk(self, payload, tokens, last):
        return {"token_ids": tokens[-1:]}


class LoadsItsTokenizer(CodecLM):
    def load(self):
        model = super().load()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
        return model


class ChangesItsModel(CodecLM):
    def load(self):
        model = super().load()
        model.lm_head.weight.neg_()
        return model


def save_llama(folder, **config):
    return save(folder, "llama", head_dim=16, **config)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_llama(folder)


def on_cpu(engine_class, folder, dtype, **stage):
    return build(engine_class, folder, dtype=dtype, devices="cpu", sampling=GREEDY, **stage)


def replies(engine, **options):
    return [run.joined("token_ids") for run in drive(engine, INPUTS, **options)]


@pytest.mark.parametrize(
    ("engine_class", "dtype"), [(CodecLM, "auto"), (CodecLM, "int8"), (LoadsItsTokenizer, "int8")]
)
def test_a_token_engine_runs_in_int8_as_the_thinker_does(llama, engine_class, dtype):
    talker = on_cpu(engine_class, llama[0], dtype)
    assert isinstance(talker.backend.runner, Int8Runner)
    assert list(talker.end_tokens) == [talker.tokenizer.eos_token_id] == [256]
    ours = replies(talker, every=1)
    assert ours == replies(on_cpu(CausalLM, llama[0], "int8"), batch=1)
    exact = [generate(llama[1], prompt, 1)[0] for prompt in PROMPTS]
    assert np.mean([reply[0] == token for reply, token in zip(ours, exact, strict=True)]) > 0.7
    (resumed,) = drive(talker, INPUTS[1:2], sent=ours[1][:5])
    assert resumed.marks == ours[1][5:]


def test_a_model_that_load_has_changed_is_the_one_that_runs(llama):
    talker = on_cpu(ChangesItsModel, llama[0], "auto")
    assert isinstance(talker.backend.runner, PackedRunner)
    assert replies(talker)[0][0] != generate(llama[1], PROMPTS[0], 1)[0]
    with pytest.raises(AttributeError, match=r"builds no torch model.* no lm_head"):
        on_cpu(ChangesItsModel, llama[0], "int8")
    own = type("Own", (CodecLM,), {"load": lambda self: llama[1]})
    with pytest.raises(ConfigError, match="returns a model of its own"):
        on_cpu(own, llama[0], "int8")


def with_own_head(folder):
    save_llama(folder, tie_word_embeddings=True)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].flip(0)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def as_bin(folder):
    torch.save(save_llama(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def with_unknown_setting(folder):
    save_llama(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "logit_scale": 2}))


@pytest.mark.parametrize("engine_class", [CausalLM, CodecLM])
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (with_own_head, "its own lm_head"),
        (as_bin, "cannot be read without torch"),
        (with_unknown_setting, "logit_scale"),
    ],
)
def test_what_int8_does_not_understand_runs_on_torch_or_is_refused(
    engine_class, write, cause, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # so that auto is float32
    write(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    engine = on_cpu(engine_class, tmp_path, "auto")
    assert replies(engine)[:3] == [generate(model, prompt) for prompt in PROMPTS[:3]]
    with pytest.raises(ConfigError, match=f"dtype int8 is not possible here: .*{cause}"):
        on_cpu(engine_class, tmp_path, "int8")


@pytest.mark.parametrize(("dtype", "quantised"), [("auto", False), ("int8", True)])
def test_a_large_model_runs_in_int8_only_if_asked(llama, dtype, quantised, monkeypatch):
    monkeypatch.setattr(causal_lm, "MAX_AUTO_WEIGHTS", 1000)
    engine = on_cpu(CausalLM, llama[0], dtype)
    assert isinstance(engine.backend.runner, Int8Runner) == quantised


@pytest.mark.parametrize(
    ("engine_class", "family", "config"),
    [
        (CodecLM, "llama", {}),
        (CausalLM, "mistral", {"sliding_window": 5}),
        (CausalLM, "qwen3_moe", EXPERTS),
    ],
)
def test_every_step_is_a_graph_that_was_captured_at_the_start(
    engine_class, family, config, tmp_path, monkeypatch
):
    model = save(tmp_path, family, **config)
    expected = [generate(model, prompt) for prompt in PROMPTS]
    cuda = FakeCuda(monkeypatch)
    monkeypatch.setattr(decode_graphs, "Graphs", lambda _, setting: Graphs(cuda.device, setting))
    monkeypatch.setattr("omni_serve.generation.torch.runner.pool_size", lambda *_, **__: 600)
    engine = on_cpu(engine_class, tmp_path, "float32", max_batch_size=3, max_batch_tokens=24)
    sizes = ["1 row", "2 rows", "3 rows", "16 positions", "24 positions"]
    assert len(cuda.graphs) == len(sizes)
    passes = []
    engine.backend.runner.model.register_forward_hook(lambda *_: passes.append(1))
    assert replies(engine, batch=3, every=2) == expected
    assert not passes and len(cuda.graphs) == len(sizes)


def test_a_prompt_that_is_not_finite_spoils_no_other_in_its_graph(llama):
    engine = on_cpu(CausalLM, llama[0], "float32", engine_args={"graphs": True})
    engine.backend.runner.model.get_input_embeddings().weight[255] = torch.nan
    prompts = [PROMPTS[2], [1, 255, 2, 3], PROMPTS[4]]
    before, bad, after = drive(engine, tokens(prompts))
    assert isinstance(bad.error, FloatingPointError)
    assert before.joined("token_ids") == generate(llama[1], prompts[0])
    assert after.joined("token_ids") == generate(llama[1], prompts[2])


def test_settings_that_cannot_hold_together_are_refused(llama):
    with pytest.raises(ConfigError, match="int8 runs only on the CPU"):
        build(CodecLM, llama[0], dtype="int8", devices="0")
    with pytest.raises(ConfigError, match="not for vLLM"):
        build(CodecLM, llama[0], dtype="int8", engine_args={"backend": "vllm"})
    with pytest.raises(ValueError, match="no effect without backend: vllm"):
        build(CodecLM, llama[0], engine_args={"vllm": {"enforce_eager": True}})

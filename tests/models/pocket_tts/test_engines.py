"""What Pocket TTS's engines do beyond their arithmetic: voices, seeds, restarts and bad files."""

import shutil

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from omni_serve.config.schema import Stage
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.frames import torch_runner
from omni_serve.generation.torch import decode_graphs
from omni_serve.generation.torch.graphs import Graphs
from omni_serve.models.pocket_tts import catalog
from omni_serve.models.pocket_tts.checkpoint import PocketCheckpoint
from omni_serve.models.pocket_tts.pieces import PiecePacker
from omni_serve.models.pocket_tts.talker import PocketTalker
from omni_serve.pipeline.loader import load_pipeline
from tests.loading.mock_hub import mock_hub
from tests.models.capture import FakeCuda
from tests.models.driving import build, drive
from tests.models.pocket_tts.conftest import SMALLEST
from tests.models.pocket_tts.speaking import (
    PatientTalker,
    latents,
    recording,
    relative_error,
    sentences,
    talker_of,
    variant,
    vocode,
    vocoder_of,
)

HELLO = [sentences("Hello there.")]


@pytest.fixture(scope="module")
def path(model_of):
    return model_of()[0]


@pytest.fixture(scope="module")
def talker(path):
    return build(PatientTalker, path)


def said(talker, inputs=HELLO, **options):
    (run,) = drive(talker, inputs, **options)
    if run.error:
        raise run.error
    return latents(run)


def with_tensors(path, folder, change):
    """A copy of a model, without its presets, whose tensors `change` has edited."""
    tensors = load_file(path.parent / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "other.safetensors")
    return variant(path, folder, weights_path="other.safetensors")


def test_the_noise_follows_the_seed_and_the_temperature_is_its_variance(talker):
    assert np.array_equal(said(talker, seed=1), said(talker, seed=1))
    assert not np.allclose(said(talker, seed=1), said(talker, seed=2), atol=0.1)
    assert np.array_equal(said(talker), said(talker, talker_sampling={"temperature": 0.3}))

    def first_noise(temperature):
        options = {"talker_sampling": {"temperature": temperature, "max_tokens": 1}}
        runs = drive(talker, HELLO * 16, seed=list(range(16)), **options)
        return np.array([latents(run)[0] for run in runs])

    # This model's head adds little to the noise that it is given.
    assert (first_noise(4.0) - first_noise(0)).std() == pytest.approx(2, rel=0.15)


def test_a_voice_is_prepared_once_for_all_requests_and_pieces(path, monkeypatch):
    talker = talker_of(path, dtype="int8")
    backbone = talker.model.backbone
    calls = []
    for name in ("read_prefix", "prefix_of"):
        original = getattr(backbone, name)
        monkeypatch.setattr(
            backbone, name, lambda *a, f=original: calls.append(f.__name__) or f(*a)
        )
    inputs = [[{"text": "One."}, {"text": "Two."}]] * 3
    for _ in range(2):
        drive(talker, inputs, voice="marius")
        drive(talker, inputs, voice_value=recording())
    assert calls == ["prefix_of", "read_prefix"]
    assert not np.allclose(said(talker, voice_value=recording(8)), said(talker, voice="alba"))
    assert calls[2:] == ["read_prefix"]


def test_a_tag_changes_the_voice_between_pieces(path):
    talker = talker_of(path)
    changing = [[*sentences("One."), {"text": "Two.", "waits": True, "voice": "marius"}]]
    apart = [said(talker, [sentences("One.")]), said(talker, [sentences("Two.")], voice="marius")]
    np.testing.assert_allclose(said(talker, changing), np.concatenate(apart), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_resumed_request_sends_what_was_missing(path, dtype):
    talker = talker_of(path, 0.3, dtype=dtype)
    inputs = [[{"text": "One."}, {"text": "And then two more."}]]
    (whole,) = drive(talker, inputs, voice_value=recording())
    for cut in range(1, len(whole.marks), 5):
        (rest,) = drive(talker, inputs, voice_value=recording(), sent=whole.marks[:cut])
        assert [set(chunk) for chunk in rest.chunks] == [set(c) for c in whole.chunks[cut:]]
        np.testing.assert_allclose(latents(rest), latents(whole)[cut:], atol=1e-5)


def test_both_stages_give_the_same_as_replayed_graphs(path, monkeypatch):
    options = {"voice_value": [None, recording(), None], "seed": [1, 2, 3], "every": 2}
    inputs = [sentences(text) for text in ("Hi.", "A longer sentence comes next.", "No.")]
    expected = vocode(vocoder_of(path), drive(talker_of(path, 0.3), inputs, **options))

    cuda = FakeCuda(monkeypatch)
    for module in (decode_graphs.__name__, "omni_serve.generation.codec.decoder"):
        monkeypatch.setattr(f"{module}.Graphs", lambda _, setting: Graphs(cuda.device, setting))
    # The stand-in for capturing copies the pool at each write, so the pool must be small.
    monkeypatch.setattr(torch_runner, "pool_size", lambda *_: 300)
    monkeypatch.setattr("omni_serve.models.pocket_tts.backbone._CONTEXT_LENGTH", 256)
    talker = talker_of(path, 0.3, max_batch_size=4, max_batch_tokens=16)
    vocoder = vocoder_of(path, max_batch_tokens=4)
    assert cuda.graphs
    monkeypatch.setattr(talker.model, "sample", None)
    monkeypatch.setattr(vocoder.decoder.to_latents, "forward", None)
    for ours, eager in zip(
        vocode(vocoder, drive(talker, inputs, **options)), expected, strict=True
    ):
        assert relative_error(ours, eager) < 1e-4


def test_bfloat16_stays_near_float32(path, talker):
    (exact,) = drive(talker, HELLO, voice_value=recording())
    rough = said(talker_of(path, 0.3, dtype="bfloat16"), voice_value=recording())
    assert relative_error(rough, latents(exact)) < 0.03
    (audio,) = vocode(vocoder_of(path, dtype="bfloat16"), [exact])
    assert relative_error(audio, *vocode(vocoder_of(path), [exact])) < 0.1


def test_punctuation_alone_is_not_spoken():
    packer = PiecePacker(catalog.MODELS["german"], str.split)
    assert packer.add("« … »") + packer.add('"') + packer.flush() == []


def test_a_model_without_presets_starts_and_clones(path, tmp_path):
    talker = talker_of(with_tensors(path, tmp_path, lambda tensors: None))
    assert talker.abilities.needs_voice and not talker.abilities.voices
    assert len(said(talker, voice_value=recording()))
    with pytest.raises(InvalidRequest, match="give a recording"):
        said(talker, voice="alba")


def test_weights_with_a_blank_encoder_refuse_to_clone(path, tmp_path):
    def blank(tensors):
        """As in the released open files, which are in bfloat16."""
        for name in tensors:
            tensors[name] = tensors[name].bfloat16()
            if name.startswith("mimi.encoder"):
                tensors[name].zero_()

    copy = with_tensors(path, tmp_path, blank)
    with pytest.raises(ConfigError, match=r"no preset voices.*cannot clone.*HF_TOKEN"):
        talker_of(copy)
    talker = talker_of(copy, engine_args={"voices": str(path.parent / "embeddings")})
    assert not talker.abilities.voice_kinds
    assert len(said(talker, voice="marius"))
    with pytest.raises(InvalidRequest, match=r"huggingface\.co/kyutai/pocket-tts, set HF_TOKEN"):
        said(talker, voice_value=recording())


def test_a_named_model_clones_only_once_its_gated_weights_can_be_had(path, tmp_path, monkeypatch):
    weights = (path.parent / "model.safetensors").read_bytes()
    folder = f"languages/{SMALLEST}"
    files = {
        f"{folder}/tokenizer.model": (path.parent / "tokenizer.model").read_bytes(),
        f"{folder}/embeddings/alba.safetensors": (
            path.parent / "embeddings/alba.safetensors"
        ).read_bytes(),
    }
    config = catalog.MODELS[SMALLEST]
    gated_commit = config.weights_path.partition("@")[2]
    open_commit = config.weights_path_without_voice_cloning.partition("@")[2]
    tokenizer_commit = config.flow_lm.lookup_table.tokenizer_path.partition("@")[2]
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.publish(files)
        hub.commits[tokenizer_commit] = files
        hub.commits[open_commit] = files | {f"{folder}/model.safetensors": weights}
        talker = talker_of(SMALLEST)
        assert talker.abilities.voices[0] == "alba" and talker.abilities.languages == ("english",)
        assert len(said(talker))
        with pytest.raises(InvalidRequest, match="gated"):
            said(talker, voice_value=recording())
        with pytest.raises(InvalidRequest, match="cannot load the voice eve"):
            said(talker, voice="eve")

        hub.commits[gated_commit] = hub.commits[open_commit]
        hub.asked.clear()
        assert talker_of(SMALLEST).abilities.why_no_cloning and not hub.asked
        monkeypatch.setattr("huggingface_hub.get_token", lambda: "a token")
        assert len(said(talker_of(SMALLEST), voice_value=recording()))


def test_a_preset_may_have_spare_room_and_the_older_form_but_not_another_models_shape(
    path, tmp_path
):
    states = load_file(path.parent / "embeddings/marius.safetensors")
    older = {}
    for name, cache in states.items():
        if name.endswith("/cache"):
            older[name] = torch.cat([cache, torch.full_like(cache, torch.nan)], 2)
            older[name.replace("/cache", "/current_end")] = torch.zeros(cache.shape[2])
    save_file(older, tmp_path / "older.safetensors")
    save_file(dict(list(older.items())[2:]), tmp_path / "foreign.safetensors")
    (tmp_path / "damaged.safetensors").write_text("no tensors")
    talker = talker_of(path, engine_args={"voices": str(tmp_path)})
    assert np.array_equal(said(talker, voice="older"), said(talker, voice="marius"))
    with pytest.raises(InvalidRequest, match="not made by this model"):
        said(talker, voice="foreign")
    with pytest.raises(InvalidRequest, match="cannot load the voice damaged"):
        said(talker, voice="damaged")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("flow_lm.transformer.num_layers", 7, r"layers\.7\..* no place"),
        ("flow_lm.transformer.num_layers", 9, "lacks the tensor"),
        ("flow_lm.flow.type", "lsd", "lacks the tensor flow_lm.flow_net.time_embed"),
        ("flow_lm.flow.dim", 32, r"in the shape \(64, 32\)"),
        ("flow_lm.flow.kind", "lsd", r"flow_lm\.flow\.kind"),
        ("flow_lm.lookup_table.n_bins", 3999, "has 4000 tokens"),
        ("mimi.weights_path", "codec.safetensors", "top-level weights_path"),
        ("weights_path", "nowhere.safetensors", "does not exist"),
    ],
)
def test_a_yaml_that_does_not_describe_its_files_is_refused(path, tmp_path, key, value, message):
    config = yaml.safe_load(path.read_text())
    *sections, name = key.split(".")
    section = config
    for parent in sections:
        section = section[parent]
    section[name] = value
    with pytest.raises(ConfigError, match=message):
        talker_of(variant(path, tmp_path, **config), dtype="auto", devices="cpu")


def test_a_model_is_a_name_a_yaml_or_the_yamls_folder(path, tmp_path):
    assert PocketCheckpoint.read(str(path.parent)) == PocketCheckpoint.read(str(path))
    (tmp_path / "german").mkdir()
    assert PocketCheckpoint.read(str(tmp_path / "german")).language == "de"
    with pytest.raises(ConfigError, match=r"one of: english, .*spanish_24l"):
        load_pipeline("pocket-tts", model="klingon")


def test_resume_watches_the_files_that_a_voice_is_made_from(path, tmp_path):
    shutil.copy(path.parent / "embeddings/alba.safetensors", tmp_path / "ann.safetensors")
    stage = Stage(engine="x", model=str(path), engine_args={"voices": str(tmp_path)})
    names = {file.name for file in PocketTalker.voice_files(stage, "ann")}
    assert names == {"english.yaml", "model.safetensors", "tokenizer.model", "ann.safetensors"}

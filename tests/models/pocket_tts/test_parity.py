"""Our Pocket TTS against its makers' package, on random weights in the released shapes."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pocket_tts.default_parameters import get_default_voice_for_language
from pocket_tts.models import flow_lm
from pocket_tts.models.text_chunking import prepare_text_prompt, split_into_best_sentences
from pocket_tts.modules.stateful_module import init_states
from pocket_tts.utils import utils
from pocket_tts.utils.config import CONFIGS_DIR
from safetensors.torch import save_file

from omni_serve.models.pocket_tts import catalog
from omni_serve.models.pocket_tts.checkpoint import PocketCheckpoint
from omni_serve.models.pocket_tts.head import FlowHead
from omni_serve.models.pocket_tts.pieces import PiecePacker, load_tokenizer
from omni_serve.models.pocket_tts.weights import LayerReader
from scripts.tiny_pocket_tts import SENTENCES
from tests.models.driving import Run, drive
from tests.models.pocket_tts.speaking import (
    latents,
    recording,
    relative_error,
    sentences,
    talker_of,
    variant,
    vocode,
    vocoder_of,
)

MODELS = ["english", "english_7m_2026-10", "english_2m_2026-10"]
"""Between them they have each released kind of head, text table, attention and decoder."""
TEXTS = ["Hello there.", "the morning train left the little town at nine,", "No"]
CASES = [(TEXTS[0], "alba"), (TEXTS[1], None), (TEXTS[2], "marius")]
"""A text, and a preset or None for the clone."""


@pytest.fixture(scope="module")
def expected_of(model_of):
    @functools.cache
    def speak(name):
        path, model = model_of(name)
        model.temp = 0
        audio = []
        for text, preset in CASES:
            voice = path.parent / f"embeddings/{preset}.safetensors"
            if preset is None:
                voice = torch.tensor(recording().samples)[None]
            audio.append(
                model.generate_audio(model.get_state_for_audio_prompt(voice), text).numpy()
            )
        return audio

    return speak


@pytest.fixture(scope="module")
def float32_engines_of(model_of):
    """The full size takes long to load, so the tests share each model's talker and vocoder."""

    @functools.cache
    def load(name):
        path, _ = model_of(name)
        return talker_of(path), vocoder_of(path)

    return load


def speak(talker, count, **options):
    cases = [CASES[index % len(CASES)] for index in range(count)]
    return drive(
        talker,
        [sentences(text) for text, _ in cases],
        voice=[preset for _, preset in cases],
        voice_value=[None if preset else recording() for _, preset in cases],
        **options,
    )


@pytest.mark.parametrize("name", MODELS)
def test_presets_and_a_clone_sound_as_the_packages_in_any_batch(
    float32_engines_of, expected_of, name
):
    expected = expected_of(name)
    talker, vocoder = float32_engines_of(name)
    for batch in (1, 3, 8):
        batches = []
        runs = speak(talker, max(batch, len(CASES)), batch=batch, batches=batches)
        assert max(map(len, batches)) == batch
        for index, audio in enumerate(vocode(vocoder, runs)):
            assert relative_error(audio, expected[index % len(CASES)]) < 1e-4


@pytest.mark.parametrize("name", ["english", "english_2m_2026-10"])
def test_the_default_precision_stays_near_float32_and_ignores_the_batch(
    model_of, float32_engines_of, name
):
    path, _ = model_of(name)
    exact_talker, exact_vocoder = float32_engines_of(name)
    exact = speak(exact_talker, 3, talker_sampling={"temperature": 0.3})
    talker = talker_of(path, 0.3, dtype="auto", devices="cpu")
    alone = speak(talker, 3, batch=1)
    together = speak(talker, 8, every=1)
    for one, other, float32 in zip(alone, together, exact, strict=False):
        np.testing.assert_array_equal(latents(one), latents(other))
        assert 0 < relative_error(latents(one)[:9], latents(float32)[:9]) < 0.03

    (audio,) = vocode(vocoder_of(path, dtype="auto", devices="cpu"), exact[:1])
    assert 0 < relative_error(audio, *vocode(exact_vocoder, exact[:1])) < 0.01


@pytest.mark.parametrize("name", ["english", "english_2m_2026-10"])
def test_chunks_equal_the_whole_beyond_the_decoders_window(model_of, float32_engines_of, name):
    _, model = model_of(name)
    _, vocoder = float32_engines_of(name)
    frames = np.random.default_rng(0).normal(size=(20, 32)).astype(np.float32)
    run = Run(chunks=[{"codes": frames, "begins": True}])
    denormalized = torch.tensor(frames) * model.flow_lm.emb_std + model.flow_lm.emb_mean
    whole = decode_whole(model, denormalized)
    for chunking in ({"max_frames": 1}, {"max_frames": 7}, {"live": False}):
        (audio,) = vocode(vocoder, [run], **chunking)
        assert relative_error(audio[120:], whole[120:]) < 1e-4


def decode_whole(model, frames):
    state = init_states(model.mimi, batch_size=1, sequence_length=16 * len(frames))
    return model.mimi.decode_from_latent(frames[None], state)[0, 0].numpy()


@pytest.mark.parametrize("kind", ["lsd", "drifting", "pointwise", "flow_matching"])
def test_each_head_makes_the_packages_latent_of_noise(model_of, tmp_path, kind):
    path, model = model_of()
    config = model.config.flow_lm.model_copy(deep=True)
    config.flow.type = kind
    theirs = flow_lm.FlowLMModel.from_pydantic_config(config, 32, True).flow_net.requires_grad_(
        False
    )
    save_file(theirs.state_dict(prefix="flow_lm.flow_net."), tmp_path / "head.safetensors")
    our_config = PocketCheckpoint.read(str(path)).config.flow_lm.flow
    reader = LayerReader(tmp_path / "head.safetensors")
    ours = FlowHead(reader, our_config.model_copy(update={"type": kind}), 64, 32)

    states = torch.randn(3, 64)
    noise = torch.randn(3, 32)
    decode = getattr(flow_lm, f"{kind.replace('flow_matching', 'ot')}_decode")
    torch.testing.assert_close(
        ours(states, noise), decode(functools.partial(theirs, states), noise)
    )


def test_a_piece_ends_where_the_packages_does_or_at_its_limit(model_of, tmp_path, monkeypatch):
    path, model = model_of()
    model.temp = 0
    state = model.get_state_for_audio_prompt(path.parent / "embeddings/alba.safetensors")
    vocoder = vocoder_of(path)

    def compare(threshold):
        monkeypatch.setattr(model, "eos_threshold", threshold)
        talker = talker_of(variant(path, tmp_path, default_eos_threshold=threshold))
        (run,) = drive(talker, [sentences("No")])
        (audio,) = vocode(vocoder, [run])
        assert relative_error(audio, model.generate_audio(state, "No").numpy()) < 1e-4
        return run

    endless = compare(100.0)
    assert endless.finish_reason == "length"
    # Just above the first score that counts, so that a later frame is the first to pass it.
    scores = [frame[-1] for _, _, frame in endless.marks]
    ended = compare(scores[6] + 1e-4)
    assert ended.finish_reason == "stop"
    assert 6 + 5 < len(ended.chunks) < len(endless.chunks)


def test_a_long_text_is_spoken_in_the_packages_pieces(model_of):
    path, model = model_of()
    model.temp = 0
    texts = SENTENCES.read_text().splitlines()[:9]
    (run,) = drive(talker_of(path), [sentences(*texts)])
    assert 1 < sum("begins" in chunk for chunk in run.chunks) < len(texts)
    state = model.get_state_for_audio_prompt(path.parent / "embeddings/alba.safetensors")
    expected = model.generate_audio(state, " ".join(texts)).numpy()
    assert relative_error(*vocode(vocoder_of(path), [run]), expected) < 1e-4


def test_a_sentence_beyond_the_limit_is_cut_at_its_clauses(model_of):
    path, model = model_of()
    checkpoint = PocketCheckpoint.read(str(path))
    tokenize = load_tokenizer(checkpoint)
    text = ", ".join(line.rstrip(".?!") for line in SENTENCES.read_text().splitlines()[:9]) + "."
    packer = PiecePacker(checkpoint.config, tokenize)
    pieces = packer.add(text) + packer.flush()
    chunks = split_into_best_sentences(model.flow_lm.conditioner.tokenizer, text, 50, False, False)
    assert len(chunks) > 1
    expected = [tokenize(prepare_text_prompt(chunk, False, False)[0]) for chunk in chunks]
    assert [piece.tokens for piece in pieces] == expected


@given(
    words=st.lists(
        st.sampled_from(["où", "it’s", "«non»", '"why?",', "a;", "b:", "c"]), max_size=6
    ),
    ending=st.sampled_from(["", ".", ",", " —", '."', '"', ",)", "…", "?”", ":"]),
    name=st.sampled_from(["english", "french", "english_7m_2026-10"]),
)
def test_text_is_written_as_the_package_writes_it(words, ending, name):
    text = " ".join([*words, "end"]) + ending
    config = catalog.MODELS[name]
    packer = PiecePacker(config, str.split)
    (piece,) = packer.add(text) + packer.flush()
    written, frames = prepare_text_prompt(
        text, False, config.remove_semicolons, replace_characters=config.replace_characters
    )
    assert piece.tokens == written.split()
    assert piece.frames_after_end == frames + 2


def test_the_catalog_has_the_packages_models_and_voices():
    names = {path.stem for path in CONFIGS_DIR.glob("*.yaml")} - {"english_2026-01"}
    assert set(catalog.MODELS) == names
    for name in names:
        ours = PocketCheckpoint.read(name)
        theirs = PocketCheckpoint.read(str(CONFIGS_DIR / f"{name}.yaml"))
        assert as_used(ours.config) == as_used(theirs.config), name
        assert ours.presets() == theirs.presets()
        assert ours.presets() == {
            voice: utils.get_predefined_voice(name, voice)
            for voice in utils._ORIGINS_OF_PREDEFINED_VOICES
        }
        assert next(iter(ours.presets())) == get_default_voice_for_language(name)


def as_used(config):
    """A config in which a size that can be given in two ways is given in one."""
    keys = config.model_dump()
    backbone = keys["flow_lm"]["transformer"]
    backbone["dim_feedforward"] = config.flow_lm.transformer.intermediate_size
    del backbone["hidden_scale"]
    return keys

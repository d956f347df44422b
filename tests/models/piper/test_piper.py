import json
import shutil
import time
from dataclasses import replace
from itertools import groupby

import numpy as np
import onnx
import pytest

from omni_serve.audio.level import apply_gain
from omni_serve.config.schema import Stage
from omni_serve.engines import Job, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.loading.onnx.builder import float_value_info
from omni_serve.loading.onnx.session import open_session
from omni_serve.models.piper import voice
from omni_serve.models.piper.graph import VoiceGraph
from omni_serve.models.piper.phonemes import MAX_IDS, PiperPhonemizer
from omni_serve.models.piper.streaming import ExportedVocoder
from omni_serve.models.piper.talker import PiperTalker, PiperTalkerModel
from omni_serve.models.piper.vocoder import PiperVocoder, PiperVocoderModel, SentenceDecoder
from omni_serve.text.scripts import without_foreign_letters
from omni_serve.types.request import Request
from scripts.bench.support.kokoro_quality import log_mel_distance, through_opus

pytestmark = pytest.mark.models

HUB = "rhasspy/piper-voices"


def whole(files, ids, frames, channels):
    """The voice's own uncut graph, given the noise that the two halves draw."""
    model = onnx.load(files.graph)
    draws = [node for node in model.graph.node if node.op_type == "RandomNormalLike"]
    for number, node in enumerate(draws):
        node.CopyFrom(onnx.helper.make_node("Identity", [f"noise{number}"], node.output))
        model.graph.input.append(float_value_info(f"noise{number}"))
    scales = files.config["inference"]
    inputs = {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": np.float32([scales["noise_scale"], scales["length_scale"], scales["noise_w"]]),
        "noise0": np.random.default_rng(0).standard_normal((1, 2, len(ids)), np.float32),
        "noise1": np.random.default_rng(1).standard_normal((frames, channels), np.float32).T[None],
    }
    return (
        open_session(model.SerializeToString()).run(None, inputs | files.speaker_input)[0].ravel()
    )


def decoded(vocoder, sentence, size, threads=1):
    decoder = SentenceDecoder(vocoder, sentence, np.random.default_rng(1))
    pieces = []
    while not decoder.done:
        pieces.append(decoder.next(size, threads))
    assert all(len(piece) for piece in pieces)
    return np.concatenate(pieces)


def assert_chunks_equal_whole(files, text, sizes, as_exported=False):
    talker, vocoder = PiperTalkerModel(files), PiperVocoderModel(files, float32=True)
    assert isinstance(vocoder.blocks[0], ExportedVocoder) == as_exported
    for ids in (talker.phonemizer.sounds(words, []).ids for words in (text, "a")):
        sentence = talker.run(ids, np.random.default_rng(0))
        expected = whole(files, ids, sentence["durations"].sum(), sentence["means"].shape[1])
        assert np.abs(expected).max() > 0.01
        for size in sizes:
            np.testing.assert_allclose(decoded(vocoder, sentence, size), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "sizes"), [(voice.DEFAULT, (1, 7, 64, 9999)), ("en_GB-cori-high", (16,))]
)
def test_chunked_audio_equals_the_uncut_voice(name, sizes):
    assert_chunks_equal_whole(voice.find(HUB, name), "Red door, and a blue door.", sizes)


@pytest.mark.parametrize("name", [voice.DEFAULT, "en_GB-cori-high"])
def test_the_default_precision_is_far_nearer_than_opus_and_the_same_in_any_chunks(name):
    files = voice.find(HUB, name)
    talker = PiperTalkerModel(files)
    ids = talker.phonemizer.sounds("After a week of rain, the river had risen.", []).ids
    sentence = talker.run(ids, np.random.default_rng(0))
    exact = decoded(PiperVocoderModel(files, float32=True), sentence, 9999)
    vocoder = PiperVocoderModel(files)
    assert not isinstance(vocoder.blocks[0], ExportedVocoder)
    made = decoded(vocoder, sentence, 9999)
    assert log_mel_distance(made, exact) < log_mel_distance(through_opus(exact), exact) / 3
    np.testing.assert_array_equal(decoded(vocoder, sentence, 7, threads=2), made)


def test_a_sentence_that_ends_at_the_edge_of_a_window_equals_its_whole():
    model = PiperVocoderModel(voice.find(HUB, voice.DEFAULT), float32=True)
    rows = np.random.default_rng(0).standard_normal((1, 192), np.float32)
    for frames in (1, 2, 16, 17, 18, 19, 25, 26, 28, 29, 48, 49, 60, 61, 62, 113, 520):
        sentence = {"means": rows, "log_scales": rows * 0, "durations": np.int32([frames])}
        noise = np.random.default_rng(1).standard_normal((frames, 192), np.float32)
        at_once = rows + noise * np.float32(model.noise_scale)
        for block in model.blocks:
            at_once = block(at_once, 1)
        assert len(at_once) == 256 * frames
        np.testing.assert_allclose(decoded(model, sentence, 1), at_once, atol=1e-4)


def test_a_voice_with_renamed_weights_says_the_same_through_its_exported_layers(tmp_path, graphs):
    files = voice.find(HUB, voice.DEFAULT)
    renamed = replace(files, graph=tmp_path / "renamed.onnx")
    renamed.graph.write_bytes(
        files.graph.read_bytes()
        .replace(b".emb_rel_k", b".relative0")
        .replace(b".convs_sep.", b".depthwise.")
    )
    rebuilt, exported = (len(VoiceGraph(f.graph).talker().graph.node) for f in (files, renamed))
    assert rebuilt < exported
    fast, slow = PiperTalkerModel(files), PiperTalkerModel(renamed)
    for length in (1, 4, 5, 9, 10, 120):  # around the width of the band of relative positions
        ids = np.random.default_rng(length).integers(1, 100, length).tolist()
        made, expected = (model.run(ids, np.random.default_rng(0)) for model in (fast, slow))
        for name, value in expected.items():
            np.testing.assert_allclose(made[name], value, atol=1e-4)


def predicts_durations_as_exported(graph):
    """The exported splines scatter their results, and the rebuilt ones do not."""
    return any(node.op_type == "ScatterND" for node in graph.talker().graph.node)


def test_a_duration_predictor_is_rebuilt_only_if_it_then_predicts_the_same():
    graph = VoiceGraph(voice.find(HUB, voice.DEFAULT).graph)
    assert not predicts_durations_as_exported(graph)
    next(node for node in graph.nodes if node.op_type == "Erf").op_type = "Tanh"
    assert predicts_durations_as_exported(graph)


def test_an_encoder_with_one_more_weight_is_not_rebuilt_without_it(tmp_path, graphs):
    """Variants of VITS add such things as a language's embedding."""
    files = voice.find(HUB, voice.DEFAULT)
    model = onnx.load(files.graph)
    nodes = list(model.graph.node)
    (at,) = [n for n, x in enumerate(nodes) if x.op_type == "Gather" and x.input[1] == "input"]
    model.graph.node.insert(at + 1, onnx.helper.make_node("Add", ["x", "more"], nodes[at].output))
    model.graph.node[at].output[0] = "x"
    more = np.linspace(-0.05, 0.05, 192, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(more, "more"))
    onnx.save(model, tmp_path / "variant.onnx")
    assert_chunks_equal_whole(replace(files, graph=tmp_path / "variant.onnx"), "Red door.", (64,))


@pytest.mark.parametrize(
    ("op_type", "changes"),
    [
        ("LeakyRelu", {"alpha": 0.2}),
        ("Conv", {"pads": [0, 6]}),
        ("ConvTranspose", {"pads": [1, 3]}),
    ],
)
def test_a_decoder_of_another_shape_speaks_as_exported(op_type, changes, tmp_path, graphs, caplog):
    files = voice.find(HUB, voice.DEFAULT)
    graph = VoiceGraph(files.graph)
    *_, node = (node for node in graph.signal_nodes() if node.op_type == op_type)
    others = [other for other in node.attribute if other.name not in changes]
    node.ClearField("attribute")
    node.attribute.extend([*others, *(onnx.helper.make_attribute(*c) for c in changes.items())])
    onnx.save(graph.model, tmp_path / "variant.onnx")
    variant = replace(files, graph=tmp_path / "variant.onnx")
    assert_chunks_equal_whole(variant, "Red door, blue door.", (16,), as_exported=True)
    assert "variant.onnx has an unusual decoder" in caplog.text


def test_a_voice_is_converted_once_and_then_says_the_same_from_the_store(graphs, monkeypatch):
    def audio():
        files = voice.find(HUB, voice.DEFAULT)
        sentence = PiperTalkerModel(files).run([1, 0, 14, 0, 2], np.random.default_rng(0))
        return SentenceDecoder(PiperVocoderModel(files), sentence, np.random.default_rng(1)).next(
            9999
        )

    first = audio()
    assert sum(path.stat().st_size > 1 << 20 for path in graphs.iterdir()) == 2
    monkeypatch.delattr(VoiceGraph, "__init__")
    np.testing.assert_array_equal(audio(), first)


@pytest.fixture(scope="module")
def talker():
    return PiperTalker(Setup("talker", Stage(engine="piper.talker"), threads=2))


@pytest.fixture(scope="module")
def vocoder():
    return PiperVocoder(Setup("vocoder", Stage(engine="piper.vocoder"), threads=2))


def drive(engine, inputs, sent=(), **request):
    """One request's outputs, as (fields, mark, inputs added if it rested)."""
    engine.open(Job(Request(id="a", **request), frozenset(engine.outputs), sent))
    added, chunks = 0, []
    try:
        while True:
            while added < len(inputs) and engine.hungry("a"):
                engine.add("a", inputs[added])
                added += 1
            if added == len(inputs):
                engine.end("a")
            while not engine.ready("a"):
                time.sleep(0.01)  # its voice is loading
            output = engine.step(["a"])
            if output.failed:
                raise output.failed["a"]
            if output.ids:
                fields = {name: column[0] for name, column in output.fields.items()}
                chunks.append((fields, output.marks.get("a"), added if output.resting else None))
            if output.finished:
                return chunks
    finally:
        engine.drop("a")


def sentences(talker, *texts, **options):
    inputs = [{"text": t, "pause": 0.1, "words": [[w, w] for w in t.split()]} for t in texts]
    return [fields for fields, _, _ in drive(talker, inputs, **options)]


def test_the_first_chunk_is_small_and_later_ones_grow(talker, vocoder):
    chunks = drive(vocoder, sentences(talker, "We asked over twenty different people today."))
    sizes = [len(fields["audio"]) / fields["sample_rate"] for fields, _, _ in chunks]
    assert 0.1 < sizes[0] < 0.25
    assert sizes[0] < sizes[1] < sizes[2]


def test_a_batch_step_makes_way_for_a_live_request(talker, monkeypatch):
    ids = [f"batch{n}" for n in range(5)]
    for n, id in enumerate(ids):
        talker.open(Job(Request(id=id, live=False), frozenset(talker.outputs)))
        talker.add(id, {"text": "Go on. " * (n + 1)})
    assert talker.select(ids, 2) == ids[::-1]
    talker.open(Job(Request(id="live"), frozenset(talker.outputs)))
    assert talker.select(ids, 2) == ids[:2]
    talker.select(ids, 1)
    with monkeypatch.context() as patch:
        patch.setattr(talker, "setup", replace(talker.setup, has_newcomer=lambda: True))
        assert talker.step(ids).ids == ids[:1]
    assert talker.step(ids).ids == ids[1:]
    for id in (*ids, "live"):
        talker.drop(id)


def test_both_halves_resume_from_any_chunk_without_a_changed_sample(talker, vocoder):
    texts = ("The first sentence is a longer one.", "Second.")
    made = sentences(talker, *texts)
    inputs = [{"text": text} for text in texts]
    (_, mark, _), second = drive(talker, inputs)
    np.testing.assert_equal(drive(talker, inputs[1:], [mark])[0][0], second[0])
    chunks, start = drive(vocoder, made), 0
    for done, (_, mark, rested) in enumerate(chunks, 1):
        start = rested or start
        np.testing.assert_equal(
            [c[0] for c in drive(vocoder, made[start:], [mark])], [c[0] for c in chunks[done:]]
        )


def test_both_halves_change_voice_and_rate_and_resume_in_any_voice(talker, vocoder, tmp_path):
    files, slow = voice.find(HUB, voice.DEFAULT), str(tmp_path / "slow.onnx")
    (tmp_path / "slow.onnx").symlink_to(files.graph)
    settings = files.config | {"audio": {"sample_rate": 16_000}}
    (tmp_path / "slow.onnx.json").write_text(json.dumps(settings))
    inputs = [{"text": "One."}, {"text": "Two.", "voice": slow}, {"text": "Three."}]
    spoken = drive(talker, inputs)
    made = [fields for fields, _, _ in spoken]
    np.testing.assert_equal([c[0] for c in drive(talker, inputs[1:], [spoken[0][1]])], made[1:])
    chunks, start = drive(vocoder, made), 0
    rates = [rate for rate, _ in groupby(fields["sample_rate"] for fields, _, _ in chunks)]
    assert rates == [22_050, 16_000, 22_050]
    for done, (_, mark, rested) in enumerate(chunks, 1):
        start = rested or start
        np.testing.assert_equal(
            [c[0] for c in drive(vocoder, made[start:], [mark])], [c[0] for c in chunks[done:]]
        )


def test_ipa_that_spells_a_word_as_espeak_does_gives_the_same_sounds_and_spans():
    phonemizer = PiperPhonemizer(voice.find(HUB, voice.DEFAULT).config)
    text = "I fed a cat, then Bob's dog."
    words = [[word, word] for word in text.split()]
    directed = [["I"], ["fed"], ["a"], ["", "ˈkat", ","], ["then"], ["", "ˈbɒb", "'s"], ["dog."]]
    assert phonemizer.sounds(text, words, directed) == phonemizer.sounds(text, words)
    (warning,) = phonemizer.sounds("x", [["x", "x"]], [["", "ə☃", ""]]).warnings
    assert "lacks the sounds '☃'" in warning


def test_the_seed_decides_the_sound(talker):
    one, same, other = (sentences(talker, "Good morning to you.", seed=s)[0] for s in (1, 1, 2))
    assert one["durations"].tolist() == same["durations"].tolist() != other["durations"].tolist()


def test_words_are_timed_in_order_within_the_sentence(talker):
    (made,) = sentences(talker, "One of the extraordinarily red doors.")
    words, starts, ends = zip(*made["words"], strict=True)
    assert " ".join(words) == "One of the extraordinarily red doors."
    assert all(a < b <= c for a, b, c in zip(starts, ends, starts[1:], strict=False))
    assert words[np.argmax(np.subtract(ends, starts))] == "extraordinarily"


def test_a_sentence_of_symbols_is_run_in_parts_that_keep_every_word(talker):
    text = "a∑ " * 75
    parts = sentences(talker, text)
    assert len(parts) > 1 and max(len(part["durations"]) for part in parts) <= MAX_IDS
    assert [word for part in parts for word, _, _ in part["words"]] == text.split()
    assert [part["pause"] for part in parts] == [0] * (len(parts) - 1) + [0.1]


def test_text_that_the_voice_cannot_say_is_reported(talker):
    assert sentences(talker, "Rain is 下雨 here.")[0]["warnings"] == ["the voice cannot say '下雨'"]
    assert sentences(talker, "A ⊰ is no ∑ here.")[0]["warnings"] == ["the voice cannot say '⊰'"]
    assert without_foreign_letters("Привет café", "ru") == ("Привет café", "")


def test_control_characters_and_brackets_are_only_text(talker):
    plain, nul, brackets = sentences(talker, "red green", "red\0green", "[[red]] green")
    assert len(nul["durations"]) == len(plain["durations"]) <= len(brackets["durations"])


def test_a_voice_comes_from_a_folder_or_a_file(tmp_path):
    files = voice.find(HUB, voice.DEFAULT)
    shutil.copy(files.graph, tmp_path / "mine.onnx")
    settings = files.config | {"espeak": {"voice": "de"}}
    (tmp_path / "mine.onnx.json").write_text(json.dumps(settings))
    assert voice.find(str(tmp_path), "mine").graph == tmp_path / "mine.onnx"
    assert voice.language(HUB, str(tmp_path / "mine.onnx")) == "de"
    with pytest.raises(ConfigError, match="has no speaker 'bob'"):
        voice.find(str(tmp_path), "mine#bob")


@pytest.mark.parametrize("half", [PiperTalker, PiperVocoder])
def test_its_voices_are_told_by_their_names_or_files(half, tmp_path):
    (tmp_path / "mine.onnx").touch()
    hub, folder = Stage(engine="x"), Stage(engine="x", model=str(tmp_path))
    for name in ("de_DE-thorsten-high", "en_US-libritts-high#12", "~no/a.onnx", "a.onnx#bob"):
        assert half.has_voice(hub, name)
    assert half.has_voice(folder, "mine#2")
    for name in ("mine", "af_heart", "af_bella(2)+af_sky", "", "x" * 5000, "\0"):
        assert not half.has_voice(hub, name)
    assert not half.has_voice(folder, "x" * 5000)


@pytest.mark.parametrize("half", [PiperTalker, PiperVocoder])
def test_it_names_the_local_files_that_it_loads_for_a_voice(half, tmp_path):
    def made(name):
        paths = [tmp_path / f"{name}.onnx", tmp_path / f"{name}.onnx.json"]
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        for path in paths:
            path.touch()
        return paths

    mine, nested = made("mine"), made(f"en/en_US/ljspeech/medium/{voice.DEFAULT}")
    hub, folder = Stage(engine="x"), Stage(engine="x", model=str(tmp_path))
    assert half.voice_files(folder, "mine#2") == half.voice_files(hub, str(mine[0])) == mine
    assert half.voice_files(folder, None) == nested
    assert half.voice_files(hub, None) == half.voice_files(hub, "mine") == []
    for unknown in ("nobody", "de_DE-thorsten-high", "~no/a.onnx", "x" * 5000, "\0.onnx"):
        assert half.voice_files(folder, unknown) == []


def test_a_damaged_or_unknown_voice_fails_with_advice(talker, tmp_path):
    files = voice.find(HUB, voice.DEFAULT)
    (tmp_path / "cut.onnx").write_bytes(files.graph.read_bytes()[:100_000])
    (tmp_path / "cut.onnx.json").write_text(json.dumps(files.config))
    with pytest.raises(InvalidRequest, match=r"cut\.onnx.*delete it"):
        sentences(talker, "Hello.", voice=str(tmp_path / "cut.onnx"))
    with pytest.raises(InvalidRequest, match="'bob' is no Piper voice"):
        sentences(talker, "Hello.", voice="bob")


def test_the_limiter_keeps_quiet_audio_linear_and_loud_audio_in_range():
    out = apply_gain(np.float32([-0.3, 0.1, 0.45, 0.5, -3]), 2)
    np.testing.assert_allclose(out[:2], [-0.6, 0.2])
    assert 0.8 < out[2] < out[3] < 1 and out[4] >= -1


@pytest.mark.filterwarnings("ignore")
def test_a_voice_with_several_speakers_and_other_sizes_streams_too(tmp_path, graphs):
    """No such voice is small enough to download, so Piper's own model code makes a random one."""
    import torch
    from piper.train.vits.models import SynthesizerTrn

    class Voice(SynthesizerTrn):
        def forward(self, ids, lengths, scales, sid):
            noises = {"noise_scale": scales[0], "noise_scale_w": scales[2]}
            return self.infer(ids, lengths, sid, length_scale=scales[1], **noises)[0].unsqueeze(1)

    torch.manual_seed(0)
    encoder, decoder = (256, 9, 8, 16, 16, 32, 2, 1, 3, 0.0), ("1", (3,), ((1, 3, 5),), (4, 2), 32)
    model = Voice(*encoder, *decoder, (8, 4), n_speakers=3, gin_channels=8).eval()
    for weight in (*model.flow.parameters(), *model.dec.parameters(), *model.dp.parameters()):
        weight.data = torch.randn_like(weight) * 0.2
    example = torch.arange(30)[None], torch.tensor([30]), torch.ones(3), torch.tensor([0])
    torch.onnx.export(
        model,
        example,
        tmp_path / "choir.onnx",
        input_names=["input", "input_lengths", "scales", "sid"],
        dynamic_axes={"input": {0: "batch", 1: "phonemes"}, "input_lengths": {0: "batch"}},
        opset_version=15,
        dynamo=False,
    )
    speakers = {"num_speakers": 3, "speaker_id_map": {"ann": 2}}
    settings = voice.find(HUB, voice.DEFAULT).config | speakers
    (tmp_path / "choir.onnx.json").write_text(json.dumps(settings))
    files = voice.find(str(tmp_path), "choir#ann")
    assert files.speaker_input["sid"] == [2]
    assert not predicts_durations_as_exported(VoiceGraph(files.graph))
    assert_chunks_equal_whole(files, "Red door, and a blue door, and one more door.", (5,))


def voice_with(folder, **changes):
    (folder / "v.onnx").touch()
    settings = voice.find(HUB, voice.DEFAULT).config | changes
    (folder / "v.onnx.json").write_text(json.dumps(settings))
    return str(folder / "v.onnx")


def test_the_default_speaker_is_the_voices_own(tmp_path):
    path = voice_with(tmp_path, num_speakers=3, default_speaker_id=2)
    assert [voice.find(HUB, path + n).speaker_input["sid"][0] for n in ("", "#0")] == [2, 0]


@pytest.mark.parametrize("kind", ["pinyin", "japanese", "thai", "unheard-of"])
def test_phonemes_that_need_more_than_is_installed_are_refused_by_name(tmp_path, kind):
    with pytest.raises(ConfigError, match=rf"v\.onnx has phonemes of type '{kind}'"):
        voice.find(HUB, voice_with(tmp_path, phoneme_type=kind))


@pytest.mark.parametrize(
    ("kind", "language", "text"), [("text", "en", "Café now"), ("hebrew", "he", "שלום עולם")]
)
def test_other_phonemes_are_those_of_piper_tts(tmp_path, kind, language, text):
    from piper import PiperConfig, PiperVoice

    known = voice.find(HUB, voice.DEFAULT).config["phoneme_id_map"] | {"\u0301": [200]}
    path = voice_with(tmp_path, phoneme_type=kind, espeak={"voice": language}, phoneme_id_map=known)
    settings = voice.find(HUB, path).config
    theirs = PiperVoice(session=None, config=PiperConfig.from_dict(settings))
    sounds = PiperPhonemizer(settings).sounds(text, [[word, word] for word in text.split()])
    assert sounds.ids == theirs.phonemes_to_ids(theirs.phonemize(text.lower())[0])
    assert ([word for word, *_ in sounds.words], sounds.warnings) == (text.split(), [])

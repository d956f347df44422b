import json
import re
from pathlib import Path
from unittest.mock import Mock

import httpx
import numpy as np
import onnx
import pytest

from omni_serve import Omni
from omni_serve.engines import Job, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.loading import hub
from omni_serve.loading.onnx.session import open_session
from omni_serve.models.kokoro.decoder import KokoroDecoder
from omni_serve.models.kokoro.engine import FRAME_SAMPLES
from omni_serve.models.kokoro.generator import KokoroGenerator
from omni_serve.models.kokoro.graph import KokoroGraph
from omni_serve.models.kokoro.phonemes import MAX_PHONEMES, KokoroPhonemizer
from omni_serve.models.kokoro.talker import KokoroTalker
from omni_serve.models.kokoro.vocoder import KokoroVocoder
from omni_serve.models.kokoro.voices import KokoroVoices, dialect
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.text.frontend import TextFrontend
from omni_serve.types.request import Request
from scripts.bench.support.kokoro_quality import log_mel_distance, through_opus
from tests.listening import transcribe, word_error_rate
from tests.models.kokoro.voice_files import fetch_voices
from tests.server.live import serving

pytestmark = pytest.mark.models
MODEL = KokoroTalker.default_model
SENTENCE = "We asked over twenty different people, and they all said it was his."
UNDER_WAY = [[0, 0, 0, {"frames_sent": 1}]]
"""Only a request's first chunk loses its opening silence. After that, samples line up."""


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    return {"talker.engine_args.voices": str(fetch_voices(tmp_path_factory.mktemp("kokoro")))}


@pytest.fixture(scope="module")
def phonemizer():
    return KokoroPhonemizer(
        json.loads(hub.fetch(MODEL, "tokenizer.json").read_bytes())["model"]["vocab"]
    )


def both_halves(overrides):
    stages = load_pipeline("kokoro", overrides=overrides).stages
    return KokoroTalker(Setup("talker", stages["talker"], 2)), KokoroVocoder(
        Setup("vocoder", stages["vocoder"], 2)
    )


@pytest.fixture(scope="module")
def engines(overrides):
    return both_halves(overrides | {"talker.dtype": "float32", "vocoder.dtype": "float32"})


def run(engine, payloads, sent=(), **options):
    """The chunks, each with its mark."""
    engine.open(Job(Request(id="a", **options), frozenset(engine.outputs), sent))
    chunks, output, waiting = [], None, list(payloads)
    while not (output and output.finished):
        while waiting and engine.hungry("a"):
            engine.add("a", waiting.pop(0))
        if not waiting:
            engine.end("a")
        output = engine.step(["a"])
        assert not output.failed
        if output.ids:
            chunks.append(
                {k: v[0] for k, v in output.fields.items()} | {"mark": output.marks.get("a")}
            )
    engine.drop("a")
    return chunks


@pytest.fixture(scope="module")
def spoken(engines):
    talker, vocoder = engines
    sentences = run(talker, [{"text": SENTENCE, "words": [[w, w] for w in SENTENCE.split()]}])
    return sentences, run(vocoder, sentences, UNDER_WAY)


def audio_of(chunks):
    return np.concatenate([chunk["audio"] for chunk in chunks])


def test_a_whole_sentence_equals_the_original_graphs(engines, phonemizer):
    talker, vocoder = engines
    (sentence,) = run(talker, [{"text": "Good morning."}])
    frames, (sounds,) = sentence["frames"], phonemizer.sounds("Good morning.", [], "en-us")
    inputs = {"input_ids": [[0, *sounds.ids, 0]], "style": frames["style"], "speed": [1.0]}
    whole = open_session(str(hub.fetch(MODEL, "onnx/model.onnx")), 2).run(None, inputs)[0][0]
    start, end = frames["start"] * FRAME_SAMPLES, frames["end"] * FRAME_SAMPLES
    heard = audio_of(run(vocoder, [sentence], UNDER_WAY))
    np.testing.assert_allclose(heard, whole[start:end], atol=1e-4)
    assert np.abs(np.r_[whole[:start], whole[end:]]).max() < 0.005, "only silence is trimmed"


def test_a_long_sentence_streams_as_long_as_loud_and_nearly_as_the_whole(engines, spoken):
    sentences, chunks = spoken
    (whole,) = run(engines[1], sentences, UNDER_WAY, live=False)
    assert len(chunks[0]["audio"]) <= 12_000 < len(audio_of(chunks)) == len(whole["audio"])
    assert abs(20 * np.log10(audio_of(chunks).std() / whole["audio"].std())) < 1.5
    assert log_mel_distance(audio_of(chunks), whole["audio"]) < 2.2


def test_chunks_join_without_a_seam_wherever_they_are_cut(engines, spoken):
    sentences, chunks = spoken
    later = run(engines[1], sentences, sent=[[0, 0, 0, {"frames_sent": 14}]])
    assert len(later[0]["audio"]) == len(chunks[0]["audio"]) + 7 * FRAME_SAMPLES
    np.testing.assert_allclose(audio_of(later), audio_of(chunks), atol=1e-3)


def test_the_default_precision_is_far_nearer_than_opus_and_has_no_seam(overrides, engines, spoken):
    talker, vocoder = both_halves(overrides)
    (exact,) = run(engines[1], spoken[0], UNDER_WAY, live=False)
    sentences, exact = run(talker, [{"text": SENTENCE}]), exact["audio"]
    whole = audio_of(run(vocoder, sentences, UNDER_WAY, live=False))
    assert log_mel_distance(whole, exact) < log_mel_distance(through_opus(exact), exact) / 10
    # Other cuts make other tiles, which round otherwise. A seam would stand out from that.
    later = run(vocoder, sentences, sent=[[0, 0, 0, {"frames_sent": 14}]])
    moved = np.abs(audio_of(later) - audio_of(run(vocoder, sentences, UNDER_WAY)))
    assert moved.max() < 1e-3 + 2 * np.abs(whole - exact).max()


@pytest.mark.parametrize("text", ["Thin ice.", SENTENCE], ids=["whole", "in chunks"])
def test_a_request_opens_with_sound_and_loses_only_silence(engines, text):
    talker, vocoder = engines
    payload = {"text": text, "words": [[w, w] for w in text.split()], "pause": 0.1}
    sentences = run(talker, [payload], voice="af_sky")
    opened, later = run(vocoder, sentences), run(vocoder, sentences, UNDER_WAY)
    audio, uncut = audio_of(opened), audio_of(later)
    cut = len(uncut) - len(audio)
    assert cut > FRAME_SAMPLES and np.abs(uncut[:cut]).max() <= 1e-3 < np.abs(audio[:240]).max()
    np.testing.assert_array_equal(audio, uncut[cut:])
    assert opened[0]["words"][-1][2] == pytest.approx(later[0]["words"][-1][2] - cut / 24_000)


def test_a_restarted_vocoder_computes_only_what_it_has_not_sent(engines, spoken, monkeypatch):
    (sentences, chunks), vocoder = spoken, engines[1]
    monkeypatch.setattr(vocoder, "_generator", Mock(wraps=vocoder._generator))
    rest = run(vocoder, sentences, sent=[chunks[-2]["mark"]])
    np.testing.assert_array_equal(audio_of(rest), chunks[-1]["audio"])
    assert len(chunks) > 2
    assert vocoder._generator.call_count == 2, "once for the statistics, and once for the chunk"


def test_a_restarted_talker_leaves_out_what_it_has_sent(engines):
    payloads = [{"text": "", "pause": 0.1}, {"text": "", "pause": 0.2}]
    first, second = run(engines[0], payloads)
    assert run(engines[0], payloads, sent=[first["mark"]]) == [second]


def test_a_tag_changes_the_voice_and_its_language_and_ipa_the_sounds(engines, phonemizer):
    talker = engines[0]
    (tagged,) = run(talker, [{"text": "Hola.", "voice": "ef_dora"}])
    (own,) = run(talker, [{"text": "Hola."}], voice="ef_dora")
    np.testing.assert_equal(tagged["frames"], own["frames"])
    assert talker.language_after_change("ef_dora") == "es"
    with pytest.raises(InvalidRequest, match="unknown voice"):
        talker.language_after_change("af_nobody")
    words, plain = [["a", "a"], ["x", "x"]], phonemizer.sounds("a day", [], "en-us")[0].ids
    for ipa in ("ˈdeɪ", "dˈA"):
        assert phonemizer.sounds("a x", words, "en-us", [["a"], ["", ipa, ""]])[0].ids == plain


def test_a_graph_with_weights_that_would_be_ignored_is_refused(monkeypatch):
    path = hub.fetch(MODEL, "onnx/model.onnx")
    model = onnx.load(path)
    nodes = {node.name.removeprefix("/decoder/decoder/"): node for node in model.graph.node}
    nodes["decode.1/conv1x1/Conv"].input.append("stray_bias")
    fourth_layer = model.graph.node.add()
    fourth_layer.CopyFrom(nodes["generator/resblocks.0/convs1.2/Conv"])
    fourth_layer.name = fourth_layer.name.replace("convs1.2", "convs1.3")
    monkeypatch.setattr(onnx, "load", lambda _: model)
    with pytest.raises(ConfigError, match="conv1x1/Conv has a weight, stray_bias"):
        KokoroDecoder(KokoroGraph(path), True)
    with pytest.raises(ConfigError, match=r"convs1\.3/Conv has a weight"):
        KokoroGenerator(KokoroGraph(path), True)


def test_words_are_timed_where_they_are_heard(spoken):
    chunks = spoken[1]
    audio, words = audio_of(chunks), chunks[0]["words"]
    assert [word for word, _, _ in words] == SENTENCE.split()
    heard = np.flatnonzero(np.abs(audio) > 0.01) / 24_000
    assert abs(words[0][1] - heard[0]) < 0.1 and abs(words[-1][2] - heard[-1]) < 0.2
    (_, start, _) = words[SENTENCE.split().index("and")]
    after_comma = heard[np.argmax(np.diff(heard)) + 1]
    assert abs(start - after_comma) < 0.1


def test_text_beyond_the_models_limit_is_split_and_every_word_kept(phonemizer):
    words = ["777,777"] * 14 + ["lantern"]
    parts = phonemizer.sounds(" ".join(words), [[word, word] for word in words], "en-us")
    assert len(parts) > 2 and all(len(part.ids) <= MAX_PHONEMES for part in parts)
    assert [word for part in parts for word, _, _ in part.words] == words
    assert all(0 <= a < b <= len(part.ids) for part in parts for _, a, b in part.words)


@pytest.mark.parametrize("text", ["777,777 " * 35, "7" * 280 + " "])
def test_digits_left_to_espeak_do_not_crowd_out_the_last_word(phonemizer, text):
    reader = TextFrontend(as_written=True)
    pieces = reader.read(text + "lantern", last=True)
    parts = [part for p in pieces for part in phonemizer.sounds(p.text, p.words, "en-us")]
    (lantern,) = phonemizer.sounds("lantern", [], "en-us")
    assert parts[-1].ids[-len(lantern.ids) :] == lantern.ids


def test_every_voice_on_offer_loads_and_speaks_its_language(overrides, phonemizer):
    voices = KokoroVoices(MODEL, overrides["talker.engine_args.voices"])
    assert sorted(KokoroVoices(MODEL, None).names) == list(voices.names)
    assert set(load_pipeline("kokoro").voices.values()) <= set(voices.names)
    for name in voices.names:
        (sounds,) = phonemizer.sounds("1 2 3 4 5 6 7 8 9 10 20 100.", [], dialect(name))
        assert voices.styles(name).any() and sounds.ids and not sounds.warnings, name


def test_the_pipeline_reads_written_text_in_a_blend_and_reports_what_it_cannot_say(overrides):
    with Omni("kokoro", overrides=overrides) as omni:
        prompts = ["I can't pay **Dr. Lee** $40. 今天", "🎉"]
        said, nothing = omni.generate(prompts, verbatim=True, voice="af_bella(2)+af_sky")
        with pytest.raises(InvalidRequest, match="unknown voice 'af_nobody'"):
            list(omni.generate(["Hello."], verbatim=True, voice="af_nobody"))
    assert word_error_rate("I can't pay Doctor Lee forty dollars.", transcribe(said.audio)) == 0
    assert [word.text for word in said.words] == ["I", "can't", "pay", "Dr.", "Lee", "$40.", "今天"]
    assert re.search("cannot say '今天'", said.warnings[0])
    assert len(nothing.audio) > 0 and not nothing.audio.any()


def test_a_stored_blend_or_file_sounds_as_the_voice_that_it_is(overrides, tmp_path):
    ((key, folder),) = overrides.items()
    flags = ["--set", f"{key}={folder}", "--set", "voices.duo=af_bella(2)+af_sky"]
    with (
        serving(*flags, "--voices-dir", str(tmp_path), config="kokoro") as server,
        httpx.Client(base_url=f"{server.url}/v1/audio", timeout=120) as http,
    ):

        def store(name, voice="", data=None):
            files = {"voice_file": data} if data else {}
            return http.post(
                "voices", files={"name": (None, name), "voice": (None, voice), **files}
            )

        def said(voice):
            body = {"input": "Water.", "voice": voice, "response_format": "pcm"}
            return http.post("speech", json=body).raise_for_status().content

        george = Path(folder, "bm_george.bin").read_bytes()
        store("mix", "AF_bella(2) + af_sky").raise_for_status()
        store("mine", "bf_emma", george).raise_for_status()
        assert said("mix") == said("duo") != said("mine") == said("bm_george")
        for cause, reply in [
            ("own voices", store("af_sky", "af_bella")),
            ("unknown voice", store("x", "af_sky+./other")),
            ("nor a blend", store("x", "af_sky(0)")),
            ("no Kokoro voice", store("x", data=george[4:])),
            ("no Kokoro voice", store("x", data=b"\xff" * len(george))),
        ]:
            assert reply.status_code == 400 and cause in reply.text
        assert len(list(tmp_path.glob("*.voice"))) == 2


def test_a_client_blends_the_voices_on_offer_and_sets_their_language(overrides):
    flags = [f"--set={key}={value}" for key, value in overrides.items()]
    with serving(*flags, "--set=voices.sky=af_sky", config="kokoro") as server:

        def post(voice, **fields):
            body = {"input": "Tomato.", "voice": voice, "response_format": "pcm", **fields}
            return httpx.post(f"{server.url}/v1/audio/speech", json=body, timeout=120)

        def said(voice, **fields):
            return post(voice, **fields).raise_for_status().content

        alone = said("af_bella")
        assert said("af_bella(2)+af_sky") == said("AF_Bella(2) + sky") != alone
        assert said("af_bella", lang_code="a") == alone != said("af_bella", lang_code="b")
        for voice, cause in {
            "af_bella+../voices/af_sky": "unknown voice",
            "af_bella+af_nobody": "unknown voice",
            "af_bella(0)": "nor a blend",
            "+".join(["af_sky"] * 9): "at most 8",
        }.items():
            error = post(voice).json()["error"]
            assert error["param"] == "voice" and cause in error["message"]
        assert post("af_bella", lang_code="j").json()["error"]["param"] == "lang_code"

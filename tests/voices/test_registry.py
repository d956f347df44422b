"""Resolving voices, with abilities in place of running engines."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve import AsyncOmni
from omni_serve.engines import Abilities
from omni_serve.errors import InvalidRequest
from omni_serve.types.voice import MAX_BLENDED_VOICES, OPENAI_VOICES, find_language, parse_blend
from omni_serve.voices.request import VoiceRequest, parse_voice
from omni_serve.voices.store import VoiceMetadata, store_at
from omni_serve.voices.uploads import VoiceUploads
from tests.voices.recordings import CLONING


def loaded_registry(folder=None, **abilities):
    registry = AsyncOmni(CLONING, voices_dir=folder).voice_registry
    registry.loaded = {"vocoder": Abilities(**abilities)}
    return registry


@pytest.fixture
def namesakes(tmp_path):
    (tmp_path / "ann.wav").write_bytes(b"recording")
    (tmp_path / "ann.bin").write_bytes(b"embedding")
    return tmp_path


@pytest.mark.parametrize("kind", ["recording", "embedding"])
def test_of_files_with_one_name_each_pipeline_gets_the_one_that_it_can_use(namesakes, kind):
    registry = loaded_registry(namesakes, voice_kinds=frozenset({kind}))
    assert registry.names == ["ann"]
    assert registry.validate(VoiceRequest(name="ann")).source.read(99) == kind.encode()


def test_neither_file_is_chosen_while_both_could_be_meant(namesakes):
    cause = r"the files ann\.bin and ann\.wav are each the stored voice 'ann'"
    takes_both = loaded_registry(namesakes, voice_kinds=frozenset({"recording", "embedding"}))
    assert takes_both.names == []
    with pytest.raises(InvalidRequest, match=cause):
        takes_both.validate(VoiceRequest(name="ann"))
    with pytest.raises(InvalidRequest, match=cause):
        takes_both.find_offered("ann", "voice")

    not_started = AsyncOmni(CLONING, voices_dir=namesakes).voice_registry
    with pytest.raises(InvalidRequest, match=cause):
        not_started.resolve(VoiceRequest(name="ann")).source.read(99)


def test_a_name_with_an_audio_suffix_is_a_recording_unless_the_engine_lists_it():
    registry = loaded_registry(voices=("ann.wav",), open_voices=True)
    assert registry.validate(VoiceRequest(name="ann.wav")).name == "ann.wav"
    with pytest.raises(InvalidRequest, match="cannot clone"):
        registry.validate(VoiceRequest(name="bob.wav"))


def test_a_path_in_the_home_of_no_user_is_a_file_that_cannot_be_read():
    registry = loaded_registry(voice_kinds=frozenset({"recording"}))
    with pytest.raises(InvalidRequest, match="cannot read"):
        registry.validate(VoiceRequest(name="~no-such-user/me.wav")).source.read(99)


@pytest.mark.parametrize("config", ["{}", "[1]", '{"espeak": {"voice": 3}}', "no JSON"])
def test_a_piper_voice_with_a_broken_configuration_does_not_break_the_list(tmp_path, config):
    for name, text in {"bad": config, "good": '{"espeak": {"voice": "de"}}'}.items():
        (tmp_path / f"{name}.onnx").touch()
        (tmp_path / f"{name}.onnx.json").write_text(text)
    registry = AsyncOmni("default", voices_dir=tmp_path).voice_registry
    languages = {name: registry.language_of(name) for name in registry.names}
    assert (languages["bad"], languages["good"]) == (None, "de")


BLEND_PARTS = st.tuples(
    st.from_regex(r"[a-z_]{1,8}", fullmatch=True), st.sampled_from(["", "(2)", "(0.5)"])
)


@given(st.lists(BLEND_PARTS, min_size=1, max_size=12), st.sampled_from(["+", " + "]))
def test_a_blend_is_parsed_into_the_parts_that_it_was_written_from(parts, separator):
    parsed = parse_blend(separator.join(name + weight for name, weight in parts))
    if len(parts) > MAX_BLENDED_VOICES:
        assert parsed is None
    else:
        assert [(part.name, part.weight) for part in parsed] == parts


@given(st.lists(st.sampled_from(["ann", "BOB", "+", "(2)", " ", "/", "..", ".wav", "vocoder:"])))
def test_a_name_from_the_network_comes_to_nothing_but_voices_on_offer(pieces):
    registry = loaded_registry(voices=("ann", "bob"), open_voices=True, blends=True)
    try:
        found = registry.find_offered("".join(pieces), "voice")
    except InvalidRequest as error:
        assert error.param == "voice"
    else:
        assert {part.name for part in parse_blend(found)} <= {"ann", "bob"}


ANY_VALUE = st.none() | st.booleans() | st.integers() | st.text(max_size=8) | st.binary(max_size=4)
ANY_KEY = st.sampled_from([*VoiceRequest.model_fields, "unknown"])


@given(st.dictionaries(ANY_KEY, ANY_VALUE, max_size=3))
def test_a_voice_dict_is_taken_or_refused_by_one_of_its_keys(fields):
    try:
        request = parse_voice(fields)
    except InvalidRequest as error:
        assert {"voice": "name"}.get(error.param, error.param) in fields
    else:
        assert request.model_fields_set == {key for key in fields if fields[key] is not None}


BASE = Abilities(needs_voice=True, voice_kinds=frozenset({"recording"}), languages=("english",))


def qwen_registry(abilities, folder=None, **overrides):
    registry = AsyncOmni("qwen3-tts", overrides=overrides, voices_dir=folder).voice_registry
    registry.loaded = {"talker": abilities}
    return registry


def asked_for(registry, name):
    return registry.validate(VoiceRequest(name=registry.find_offered(name, "voice")))


def test_openai_names_are_presets_where_the_checkpoint_has_some(caplog):
    registry = qwen_registry(Abilities(voices=("serena", "vivian", "ryan", "aiden")), voice="aiden")
    spoken = {name: asked_for(registry, name).name for name in OPENAI_VOICES}
    assert (spoken["alloy"], spoken["nova"], spoken["onyx"]) == ("aiden", "vivian", "ryan")
    registry.warn_if_voiceless()
    assert not caplog.text


def test_without_presets_openai_names_are_the_default_voice_or_a_stored_namesake(tmp_path):
    for name in ("ann", "echo"):
        (tmp_path / f"{name}.wav").write_bytes(b"recording")
    registry = qwen_registry(BASE, tmp_path, voice="ann", **{"voices.nova": "echo"})
    assert set(registry.names) == {*OPENAI_VOICES, "ann"}
    for name in OPENAI_VOICES:
        expected = "echo" if name in ("echo", "nova") else "ann"
        assert asked_for(registry, name).label == expected


def test_a_stored_voice_keeps_one_of_openais_names_if_the_model_can_speak_it(tmp_path):
    store = store_at(str(tmp_path))
    store.put(
        VoiceMetadata(name="nova", kind="alias", voice="ryan", created_at=0), None, max_voices=9
    )
    (tmp_path / "ash.wav").write_bytes(b"recording")
    registry = qwen_registry(Abilities(voices=("vivian", "ryan")), tmp_path)
    nova = asked_for(registry, "nova")
    assert (nova.label, nova.name) == ("nova", "ryan")
    assert "nova" not in registry.presets  # Or it could not be replaced.
    ash = asked_for(registry, "ash")
    assert (ash.label, ash.name) == (None, "ryan")


def test_the_default_voice_may_be_a_stored_one_that_has_one_of_openais_names(tmp_path):
    (tmp_path / "nova.wav").write_bytes(b"recording")
    registry = qwen_registry(BASE, tmp_path, voice="nova")
    assert registry.validate(VoiceRequest()).label == "nova"
    assert asked_for(registry, "ash").label == "nova"


def test_a_model_with_no_voice_yet_offers_none_and_says_so(caplog):
    registry = qwen_registry(BASE)
    assert registry.names == []
    assert not registry.can_speak(None)
    with pytest.raises(InvalidRequest, match=r"no voice of its own.*give a recording"):
        asked_for(registry, "alloy")
    registry.warn_if_voiceless()
    assert "no default voice yet" in caplog.text


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ("en", "english"),
        ("English", "English"),
        ("EN-us", "english"),
        ("en_GB", "british english"),
        ("zh-Hans-CN", "chinese"),
        ("sichuan_dialect", "sichuan_dialect"),
        ("nl-BE", "nl"),
        ("de", None),
        ("-", None),
    ],
)
def test_a_language_is_found_by_its_name_or_its_code(asked, found):
    known = ("english", "british english", "chinese", "sichuan_dialect", "nl")
    assert find_language(asked, known) == found


def test_a_model_without_presets_takes_an_upload_under_one_of_openais_names(tmp_path):
    async def load_voice(voice, param):
        return voice.value

    registry = qwen_registry(BASE, tmp_path, voice="./me.wav")
    assert "alloy" in registry.presets
    uploads = VoiceUploads(registry, load_voice, try_voice=None)
    metadata = VoiceMetadata(name="Alloy", kind="recording", created_at=0)
    assert asyncio.run(uploads.check(metadata, b"recording")).metadata.name == "Alloy"

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.batch.prompts import read_prompts
from omni_serve.errors import ConfigError

LINES = ["Café “déjà vu” – 5 €.", "# not a comment", "{braces} stay"]


def read(folder, data, name="prompts.jsonl", encoding=None):
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return read_prompts(folder / name, encoding)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline, caplog):
    text = newline.join(["", LINES[0], " \t ", f"  {LINES[1]} ", "", LINES[2]])
    prompts = read(tmp_path, text.encode(encoding), "prompts.txt")
    assert [(p.index, p.content) for p in prompts] == list(enumerate(LINES))
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_mark_decides_the_encoding_even_of_an_empty_file(tmp_path, encoding):
    assert read(tmp_path, "\ufeffé".encode(encoding), "a.txt")[0].content == "é"
    with pytest.raises(ConfigError, match="holds no prompts"):
        read(tmp_path, "\ufeff".encode(encoding), "a.txt")


@pytest.mark.parametrize("text", ["Très bien.", "It costs £5.", "<?xml encoding='koi8-r'?> é"])
def test_a_short_file_is_not_guessed_at(tmp_path, text):
    with pytest.raises(ConfigError, match="is not text in UTF-8"):
        read(tmp_path, text.encode("cp1252"), "a.txt")
    assert read(tmp_path, text.encode("cp1252"), "a.txt", "cp1252")[0].content == text


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16-le", "utf-8-sig", "iso2022_jp"])
def test_a_named_encoding_is_used_without_a_notice(tmp_path, encoding, caplog):
    assert read(tmp_path, "Да, мир".encode(encoding), "a.txt", encoding)[0].content == "Да, мир"
    assert not caplog.text


@pytest.mark.parametrize(
    ("saved", "named", "says"),
    [
        ("cp1251", "cp9999", "'cp9999' is unknown"),
        ("cp1251", "base64", "'base64' is unknown"),
        ("cp1251", "utf-8", "not text in utf-8"),
        ("utf-16-le", "cp1251", "zero bytes"),
        ("utf-8", "cp1251", "is UTF-8, not cp1251"),
    ],
)
def test_a_wrong_encoding_is_refused(tmp_path, saved, named, says):
    with pytest.raises(ConfigError, match=says):
        read(tmp_path, "Да, мир".encode(saved), "a.txt", named)


@pytest.mark.parametrize(
    "data", ["Hello".encode("utf-16-le"), b"\x81\x8d\xff", b"\x89PNG\0", b"\xef\xbb\xbfcaf\xe9"]
)
def test_bytes_that_are_not_known_text_are_refused(tmp_path, data):
    with pytest.raises(ConfigError, match="Save it as UTF-8"):
        read(tmp_path, data, "prompts.txt")


@pytest.mark.parametrize("name", ["prompts.jsonl", "prompts.txt"])
def test_json_lines_bring_their_own_id_voice_and_seed(tmp_path, name, caplog):
    text = '{"id": 7, "prompt": "a", "seed": 3.0, "voice": "", "topic": 1, "gap": NaN}'
    text += '\n\n{"text": "b", "voice": "v"}'
    first, second = read(tmp_path, text, name)
    assert (first.id, first.content, first.seed, first.voice) == ("7", "a", 3, None)
    assert (second.index, second.id, second.content, second.voice.name) == (1, None, "b", "v")
    assert first.columns == {"topic": 1}
    assert "not used: 'topic'" in caplog.text


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ('{"prompt": "b"', "not valid JSON"),
        ('{"prompt": "b", "voise": "v"}', "Did you mean 'voice'"),
        ('{"prompt": "b", "prompt": "c"}', "duplicate key"),
        ('{"prompt": "b", "id": "one"}', "already on line 1"),
        ('{"prompt": "b", "seed": "3"}', "seed must be a whole number"),
        ('{"prompt": "b", "seed": true}', "seed must be a whole number"),
        ('{"prompt": "\\ud800"}', "surrogate"),
        ('{"voice": "v"}', "exactly one"),
        ("5", "expected an object"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_a_bad_line_is_refused_by_number(tmp_path, line, says):
    with pytest.raises(ConfigError, match=rf"prompts\.jsonl:3: .*{says}"):
        read(tmp_path, '{"id": "one", "prompt": "a"}\n\n' + line)


@given(st.lists(st.text(), min_size=1, max_size=4), st.sampled_from([None, 2]), st.booleans())
def test_any_text_survives_json(tmp_path_factory, texts, indent, as_list):
    records = [{"prompt": text} for text in texts]
    values = [records] if as_list else records
    data = "\n".join(json.dumps(value, indent=indent, ensure_ascii=False) for value in values)
    assert [p.content for p in read(tmp_path_factory.getbasetemp(), data)] == texts


def test_a_prompt_brings_its_own_pronunciations(tmp_path):
    table = 'text,Pronunciations,pronunciation\nSQL,"{""SQL"": ""sequel""}",mine\n'
    (prompt,) = read(tmp_path, table, "a.csv")
    assert prompt.body == {"prompt": "SQL", "pronunciations": {"SQL": "sequel"}}
    assert prompt.columns == {"pronunciation": "mine"}
    with pytest.raises(ConfigError, match=":1: pronunciations needs a word"):
        read(tmp_path, '{"prompt": "a", "pronunciations": {"a": 1}}')


@pytest.mark.parametrize("number", ["Infinity", "-Infinity", "1e999"])
@pytest.mark.parametrize("key", ["speed", "seed", "id", "voice", "json_schema"])
def test_an_infinite_setting_is_refused_with_its_line(tmp_path, key, number):
    with pytest.raises(ConfigError, match=f"prompts.jsonl:2: {key} "):
        read(tmp_path, f'"fine"\n{{"prompt": "a", "{key}": {number}}}')


def test_an_infinity_in_an_own_column_is_kept_as_text(tmp_path):
    (prompt,) = read(tmp_path, '{"prompt": "a", "score": [1, -Infinity], "gap": NaN}')
    assert prompt.columns == {"score": [1, "-Infinity"]}

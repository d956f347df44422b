import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.cli.prompts import read_prompts
from omni_serve.errors import ConfigError

LINES = ["Café “déjà vu” – 5 €.", "# not a comment", "{braces} stay"]


def read(folder, data, name="prompts.jsonl"):
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return read_prompts(folder / name)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    text = newline.join(["", LINES[0], " \t ", f"  {LINES[1]} ", "", LINES[2]])
    prompts = read(tmp_path, text.encode(encoding), "prompts.txt")
    assert [(p.index, p.content) for p in prompts] == list(enumerate(LINES))


@pytest.mark.parametrize("data", ["Hello".encode("utf-16-le"), b"\x81\x8d\xff"])
def test_bytes_that_are_not_known_text_are_refused(tmp_path, data):
    with pytest.raises(ConfigError, match="Save it as UTF-8"):
        read(tmp_path, data, "prompts.txt")


@pytest.mark.parametrize("name", ["prompts.jsonl", "prompts.txt"])
def test_json_lines_bring_their_own_id_voice_and_seed(tmp_path, name, caplog):
    text = '{"id": 7, "prompt": "a", "seed": 3.0, "voice": "", "topic": 1}'
    text += '\n\n{"text": "b", "voice": "v"}'
    first, second = read(tmp_path, text, name)
    assert (first.id, first.content, first.seed, first.voice) == ("7", "a", 3, None)
    assert (second.index, second.id, second.content, second.voice) == (1, None, "b", "v")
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

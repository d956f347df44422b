from pathlib import Path

import pytest

from omni_serve.errors import ConfigError
from omni_serve.loading.text_file import NAME_ENCODING, decode

PATH = Path("a.txt")
TEXTS = {"cp1251": "Привет, мир", "cp1250": "Příliš žluťoučký", "cp1252": "Très bien, £5"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_with_a_mark_needs_no_name(encoding):
    assert decode("\ufeffДа\r\né".encode(encoding), PATH) == "Да\né"


@pytest.mark.parametrize(("encoding", "text"), [*TEXTS.items(), ("utf-16-le", "No mark")])
def test_any_other_encoding_is_refused_until_it_is_named(encoding, text):
    with pytest.raises(ConfigError, match=r"a\.txt is not text in UTF-8.*--encoding cp1252"):
        decode(text.encode(encoding), PATH, advice=NAME_ENCODING)
    assert decode(text.encode(encoding), PATH, encoding) == text


@pytest.mark.parametrize(
    ("declared", "saved", "text"),
    [
        ("windows-1251", "cp1251", "Привет"),
        ("ISO-8859-1", "cp1252", "“Très”"),
        ("iso-2022-jp", "iso2022_jp", "今日"),
        ("koi8-r", "utf-8", "Привет"),
    ],
)
def test_html_may_declare_its_encoding(declared, saved, text):
    page = f'<meta charset="{declared}">{text}'
    assert decode(page.encode(saved), PATH, html=True) == page


@pytest.mark.parametrize("head", ["<p>", '<meta charset="utf-8">', '<meta charset="klingon">'])
def test_html_that_declares_nothing_true_is_refused(head):
    with pytest.raises(ConfigError, match="--encoding cp1252"):
        decode(f"{head}Привет".encode("cp1251"), PATH, advice=NAME_ENCODING, html=True)

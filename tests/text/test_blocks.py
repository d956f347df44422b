"""Closed blocks are skipped, and what only looks like the start of one hides nothing."""

import random

import pytest

from omni_serve.text import spoken_form
from omni_serve.text.blocks import BlockScanner
from omni_serve.text.frontend import TextFrontend
from omni_serve.text.spans import BlockStart

FRAGMENTS = [
    *(
        "```",
        "````",
        "```py",
        "~~~",
        "~~~~~",
        "`",
        "~",
        "`" * 210,
        "<think>",
        "</think>",
        "<Style>",
    ),
    *(
        "<!--",
        "-->",
        "<",
        "\n",
        "\n",
        "\n\n",
        "\r\n",
        " ",
        " tag",
        "Title",
        "Run:",
        "So. ",
        "x" * 300,
    ),
]


def said(parts, **options):
    warnings = []
    reader = TextFrontend(warn=warnings.append, **options)
    pieces = [piece for part in parts for piece in reader.read(part)]
    pieces += reader.read("", last=True)
    return " ".join(piece.text for piece in pieces if piece.text), warnings


def scanned(parts, reads_unclosed):
    scanner = BlockScanner(reads_unclosed=reads_unclosed)
    found = [each for part in parts for each in scanner.feed(part)]
    found += scanner.feed("", last=True)
    return "".join(each if isinstance(each, str) else f"{{{each}}}" for each in found)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Title\n~~~~~\nIt costs $5.", "Title. It costs five dollars."),
        ("Salt\n~~~~\n\nOne.\n\nA long title\n~~~~\nTwo.", "Salt. One. A long title. Two."),
        ("Salt\r\n~~~~\r\nOne.\r\n\r\nTea\r\n~~~~\r\nTwo.", "Salt. One. Tea. Two."),
        ("One.\n\n~~~\n\nTwo.\n\n~~~\n\nThree.", "One. Two. Three."),
        ("Hello~~~\nBye~~~\nSo.", "Hello. Bye. So."),
        ("One.\n```\nTwo. [voice:a]Three.", "One. Two. Three."),
        ("<think>It never ends.", "It never ends."),
        ("One.\n<!-- Two.\n\nThree.", "One. Two. Three."),
        ("<think>One. <think>Two.", "One. Two."),
    ],
)
def test_what_opens_no_closed_block_is_read(text, expected):
    assert spoken_form(text) == expected
    assert said(text, is_stream=True) == (expected, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Run this:\n~~~\nx = 1\n~~~\nDone.", "Run this: Code block skipped. Done."),
        ("Title\n~~~py\nx = 1\n~~~", "Title. Code block skipped."),
        ("````\n```\nx\n```\n````\nDone.", "Code block skipped. Done."),
        ("<THINK>No.</think>Yes.", "Yes."),
        ("<think>One.\n```\nx\n```\nTwo.", "One. Code block skipped. Two."),
    ],
)
def test_a_closed_block_is_skipped(text, expected):
    assert spoken_form(text) == expected
    assert said(text, is_stream=True)[0] == expected


def test_a_reply_that_is_cut_off_within_a_block_does_not_read_it():
    assert said("Hi. <thinking>No", is_reply=True) == (
        "Hi.",
        ["what stood in <thinking> was skipped"],
    )
    assert said("Hi.\n```\nx = 1", is_reply=True)[0] == "Hi. Code block skipped."
    assert said("Run this: ```sh\nls -l", is_reply=True)[0] == "Run this: Code block skipped."
    assert said("Title\n~~~~~\nText.", is_reply=True) == ("Title. Text.", [])


def test_the_text_before_a_block_does_not_wait_for_its_end():
    assert [piece.text for piece in TextFrontend().read("Run this\n```\nx")] == ["Run this."]


@pytest.mark.parametrize("reads_unclosed", [True, False])
def test_blocks_do_not_depend_on_where_the_text_is_cut(reads_unclosed):
    draw = random.Random(0)
    for _ in range(300):
        text = "".join(draw.choices(FRAGMENTS, k=draw.randint(1, 16)))
        cuts = sorted(draw.choices(range(len(text)), k=8))
        parts = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        whole = scanned([text], reads_unclosed)
        assert scanned(parts, reads_unclosed) == whole, text
        assert scanned(text, reads_unclosed) == whole, text


def test_time_is_linear_in_open_blocks():
    scanner = BlockScanner()
    found = []
    for _ in range(2_000):
        found += scanner.feed("<think>So. ")
        assert len(scanner._text) < 600
    found += scanner.feed("", last=True)
    assert found.count(BlockStart(is_code=False)) == 1  # The rest was searched only once.
    assert "".join(each for each in found if isinstance(each, str)) == "<think>So. " * 2_000

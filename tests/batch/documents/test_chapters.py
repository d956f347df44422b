import textwrap

import pytest

from tests.batch.documents.books import chapters, texts

PROSE = textwrap.fill("The wagon left at sunrise, and the road was wet from the storm. " * 3, 75)


@pytest.mark.parametrize(
    ("headings", "expected"),
    [
        ("# 01\n## Road|# 02\n## Inn", ["01. Road", "02. Inn"]),
        ("# Chapter 1\n# Road|# Chapter 2\n# Inn", ["Chapter 1. Road", "Chapter 2. Inn"]),
        ("# Part I\n## Road|## Inn", ["Part I", "Road", "Inn"]),
        ("# Salt|# Salt\n## 1|## 2", ["Salt", "1", "2"]),
        ("# Song|# Song", ["Song", "Song"]),
    ],
)
def test_a_chapter_has_its_number_and_name_and_a_repeated_title_is_none(read, headings, expected):
    text = f"{headings}|".replace("|", f"\n\n{PROSE}\n\n")
    assert chapters(read("a.md", text)) == expected


@pytest.mark.parametrize("change", [str, str.upper, "{}.".format])
def test_a_long_heading_begins_a_chapter(read, change):
    name = change(
        "Chapter II. In which two brothers come to a river, " + "and quarrel " * 5 + "too"
    )
    parts = ["Chapter I. Salt", PROSE, textwrap.fill(name, 75), PROSE]
    assert chapters(read("a.txt", "\n\n".join(parts))) == ["Chapter I. Salt", name]


@pytest.mark.parametrize("page", ["", "      14"])
def test_contents_whose_names_have_lines_of_their_own_are_not_read(read, page):
    contents = ["CONTENTS", "CHAPTER I\n      Page", f"Salt{page}", "CHAPTER II", f"The Ford{page}"]
    book = read("a.txt", "\n\n".join([*contents, "CHAPTER I", PROSE, "CHAPTER II", PROSE]))
    assert chapters(book) == ["CHAPTER I", "CHAPTER II"]
    assert len(texts(book)) == 4


@pytest.mark.parametrize(
    "contents", ["I. Salt ..... 1\nII. The Ford ..... 14", "I\n\nSalt   1\n\nII\n\nThe Ford   14"]
)
def test_contents_with_bare_numbers_are_not_read(read, contents):
    book = read("a.txt", "\n\n".join(["CONTENTS", contents, "I", PROSE, "II", PROSE]))
    assert (chapters(book), len(texts(book))) == (["I", "II"], 4)


def test_header_lines_give_the_title_and_author(read):
    book = read("a.txt", "Title: The Barn\nAuthor: A. Writer\n\nRain fell.\n")
    assert (book.title, book.author, texts(book)) == ("The Barn", "A. Writer", ["Rain fell."])

import random

import pytest

from omni_serve.text import pronunciations_in, spoken_form
from omni_serve.text.frontend import MAX_VOICES, NO_IPA, TaggedVoice, TextFrontend
from omni_serve.text.ipa import as_espeak
from omni_serve.text.parser import MAX_PAUSE_SECONDS, MAX_SILENCE_SECONDS
from omni_serve.text.pronunciations import MAX_GROWTH, PronunciationTable
from omni_serve.text.tags import MAX_TAG_CHARS, TagScanner

FRAGMENTS = [
    *("[pause:1.5s]", "[pause:", "[voice:de]", "[voice:a]", "[voice:nobody]", "[Lee](/liː/)"),
    *("[guide](/docs/)", "[1]", "[", "]", "](/", "/)", "<", ">", "a < b", "<speak>", "</speak>"),
    *('<break time="20ms"/>', '<voice name="de">', "</voice>", '<sub alias="3 ways">', "</sub>"),
    *('<phoneme ph="ə">', "</phoneme>", '<say-as interpret-as="digits">', "</say-as>", "<p>"),
    *(
        "</s>",
        "<emphasis>",
        "<!--",
        "-->",
        "&amp;",
        "&",
        "Dr.",
        "12",
        "Yes, ",
        "word",
        "the ",
        "<break>",
        "<THINK>",
        "</Think>",
        "word " * 30,
    ),
    *(". ", " ", "  ", "\n", "\n\n", "`", "\n```\n", "\n~~~~\n", "\\", "\U00017000", "好。"),
]


def find_voice(name):
    return None if name == "nobody" else TaggedVoice(name, "de" if name == "de" else "en")


def read(*parts, **options):
    warnings = []
    options = {"find_voice": find_voice, "takes_ipa": True, **options}
    reader = TextFrontend(warn=warnings.append, **options)
    pieces = [piece for part in parts for piece in reader.read(part)]
    pieces += reader.read("", last=True)
    return pieces, set(warnings)


def silence(text, **options):
    return sum(piece.pause for piece in read(text, **options)[0] if piece.is_tagged_pause)


def voices(text):
    return [(piece.voice, piece.text) for piece in read(text)[0] if piece.text]


@pytest.mark.parametrize("seed", range(4))
def test_direction_does_not_depend_on_where_the_text_is_cut(seed):
    draw = random.Random(seed)
    for _ in range(60):
        text = "".join(draw.choices(FRAGMENTS, k=draw.randint(1, 20)))
        cuts = sorted(draw.choices(range(len(text)), k=4))
        parts = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        whole = read(text, first_clause_words=3)
        assert read(*parts, first_clause_words=3) == whole, text
        assert read(*text, first_clause_words=3) == whole, text
        shown = "".join(word for piece in whole[0] for pair in piece.words for word in pair)
        assert "foo" not in shown.lower() and "א" not in shown  # the placeholders of marked words


@pytest.mark.parametrize("text", ["a < b", "x <3 y", "see [1] ", "a <b and c", "[guide](h"])
def test_what_cannot_become_a_tag_is_not_held_back(text):
    assert "".join(TagScanner().feed(text)) == text


@pytest.mark.parametrize(
    ("opening", "most"), [("[", 61), ("[a](/", 205), ('<a b="', MAX_TAG_CHARS), ("<!--", 512)]
)
def test_an_unfinished_tag_holds_text_back_only_so_far(opening, most):
    scanner, text, left = TagScanner(), opening + "so on " * 100, 0
    for fed, char in enumerate(text, 1):
        left += sum(map(len, scanner.feed(char)))
        assert fed - left <= most
    assert left == len(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("Hi. [pause:1.5s] Bye.", 1.5),
        ("[PAUSE:250ms]", 0.25),
        ("Hi<break time=\"2s\"/>there<break time='750ms' />", 2.75),
        (
            '<speak>a<break/>b<break strength="x-strong"></break>c<break strength="none"/></speak>',
            2,
        ),
        ("Write `[pause:1s]` or \\[pause:1s].\n```\n[pause:1s] <break/>\n```", 0),
    ],
)
def test_pauses_last_as_long_as_asked(text, seconds):
    assert silence(text) == pytest.approx(seconds)


def test_pauses_are_bounded_and_come_in_short_pieces():
    assert silence("[pause:9999s]") == pytest.approx(MAX_PAUSE_SECONDS)
    pieces, (warning,) = read("Hi [pause:50s]" * 20)
    assert sum(p.pause for p in pieces if p.is_tagged_pause) == pytest.approx(MAX_SILENCE_SECONDS)
    assert max(piece.pause for piece in pieces) <= 1
    assert "shortened" in warning


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("One [pause:1s] two [voice:a] [three](/θɹiː/).", "One two three."),
        ("See the [guide](/docs/).", "See the guide."),
        ('<sub alias="World Wide Web 2">WWW</sub> rocks', "World Wide Web two rocks"),
        ("<?xml version='1.0'?><speak>\n  Tom &amp;\n  Jo<!-- no -->\n</speak>", "Tom and Jo"),
        ("<speak><s>One</s><s>Two</s></speak>", "One. Two."),
        ('Dr. <phoneme ph="liː">Lee</phoneme> came.', "Doctor Lee came."),
    ],
)
def test_spoken_form_leaves_direction_out(text, said):
    assert spoken_form(text) == said


@pytest.mark.parametrize(
    ("how", "text", "said"),
    [
        ('"characters"', "Ab1m", "A- B one M"),
        ('"spell-out"', "a.b", "A- dot B"),
        ('"cardinal"', "1906", "one thousand nine hundred six"),
        ('"cardinal"', "-2.5", "minus two point five"),
        ('"ordinal"', "21", "twenty first"),
        ('"ordinal"', "XIV", "fourteenth"),
        ('"digits"', "120", "one two zero"),
        ('"date" format="dmy"', "3.4.2026", "April third, twenty twenty six"),
        ('"date" format="yyyymmdd"', "19600910", "September tenth, nineteen sixty"),
        ('"date" format="my"', "3/1999", "March nineteen ninety nine"),
        ('"date"', "2026-12-25", "December twenty fifth, twenty twenty six"),
        ('"telephone"', "+1 (800) 0100", "plus one, eight zero zero, zero one zero zero"),
    ],
)
def test_say_as_is_heard_and_captions_show_what_was_written(how, text, said):
    (piece,), warnings = read(f"<say-as interpret-as={how}>{text}</say-as>")
    assert piece.words == [(text, said)] and not warnings


@pytest.mark.parametrize(
    ("text", "said", "cause"),
    [
        ('<prosody rate="slow">Go</prosody> on', "Go on", "<prosody>"),
        ('<speak><lang xml:lang="de">Go</lang> <mark name="a"/></speak>', "Go", "<mark>"),
        ('<phoneme alphabet="x-sampa" ph="g@U">Go</phoneme>', "Go", "only IPA"),
        ('<sub alias="lost">Go on', "Go on", "not closed"),
        ('<sub alias="x">' + "go " * 70 + "</sub>", "go " * 69 + "go", "200 characters"),
        ('<say-as interpret-as="ordinal">Go</say-as>', "Go", "'ordinal'"),
        ('Go<break time="soon"/>on', "Go on", "needs a time"),
        ('<voice gender="male">Go</voice>', "Go", "needs a name"),
        ("Go [rate:1.5] on", "Go on", "[rate:]"),
    ],
)
def test_what_is_not_obeyed_is_warned_of_and_keeps_its_text(text, said, cause):
    pieces, warnings = read(text)
    assert " ".join(piece.text for piece in pieces) == said
    assert any(cause in warning for warning in warnings)


def test_voices_nest_and_each_is_read_in_its_language():
    text = (
        '1 <voice name="a">2 <voice name="de">3 <voice name="nobody">4</voice></voice> 5</voice> 6'
    )
    assert voices(text) == [
        (None, "one"),
        ("a", "two"),
        ("de", "drei vier"),
        ("a", "five"),
        (None, "six"),
    ]
    assert voices("Hi.[voice:a]So. Be it.") == [(None, "Hi."), ("a", "So."), ("a", "Be it.")]


def test_a_text_names_only_so_many_voices():
    pieces, (warning,) = read("".join(f"[voice:v{n}]Hi. " for n in range(50)))
    assert len({piece.voice for piece in pieces}) == MAX_VOICES
    assert "at most" in warning


def test_ipa_goes_beside_the_written_words():
    (piece,), _ = read("In [New York](/nu jɔɹk/)'s [2](/tuː/).")
    assert piece.words == [("In", "In"), ("New York's", "New York's"), ("2.", "two.")]
    assert piece.phonemes == [["In"], ["", "nu jɔɹk", "'s"], ["", "tuː", "."]]


@pytest.mark.parametrize(
    ("target", "always", "if_allowed"),
    [("kæt", True, True), ("docs", False, True), ("français", False, True), ("v2-a", False, False)],
)
def test_a_link_is_ipa_only_by_a_phonetic_sign_or_if_tags_are_allowed(target, always, if_allowed):
    for allows, is_ipa in ((False, always), (True, if_allowed)):
        (piece,), _ = read(f"[word](/{target}/)", allows_plain_ipa=allows)
        assert piece.text == "word" and bool(piece.phonemes) == is_ipa


def test_a_talker_without_ipa_gets_the_written_word_and_the_caller_a_warning():
    (piece,), warnings = read("[Lee](/liː/) SQL", takes_ipa=False, pronunciations={"SQL": "/ə/"})
    assert (piece.text, piece.phonemes, warnings) == ("Lee SQL", None, {NO_IPA})


def test_text_as_written_has_no_direction():
    text = "Hi [pause:1s] [voice:a] <break/> [a](/ə/)"
    (piece,), warnings = read(text, as_written=True)
    assert (piece.text, piece.voice, piece.phonemes, warnings) == (text, None, None, set())


def test_pronunciations_may_be_ipa():
    (piece,), _ = read("Use nginx, Nginx.", pronunciations={"nginx": "/ˈɛndʒɪn ɛks/"})
    assert piece.phonemes == [["Use"], ["", "ˈɛndʒɪn ɛks", ","], ["", "ˈɛndʒɪn ɛks", "."]]


def test_a_text_holds_the_pronunciations_of_its_whole_words():
    given = {"SQL": "a", "new york": "b", ".NET": "c", "C++": "d", "York": "e"}
    said = spoken_form("sql SQLite New York, York ASP.NET (C++)", "und", given)
    assert said == "sql SQLite b, e ASP.NET (d)"
    applied = pronunciations_in("**SQL** in New York\n```\nC++\n```", given)
    assert applied == {"SQL": "a", "new york": "b"}


def test_pronunciations_that_overlap_match_each_word_once():
    text = " ".join(random.Random(0).choices("ab", k=150))
    given = {text[at : at + size]: "x" for at in range(0, 40, 2) for size in range(1, 100, 2)}
    matches = list(PronunciationTable(given).find(text, pytest.fail))
    assert " ".join(match.key for match in matches) == text


@pytest.mark.parametrize("name", ["break", "voice", "speak", "say-as"])
def test_a_tag_that_is_spoken_of_is_read(name):
    pieces, warnings = read(*f"Use the <{name}> tag.")
    assert ([piece.text for piece in pieces], warnings) == ([f"Use the {name} tag."], set())


def test_pronunciations_cannot_swell_a_sentence():
    pieces, (warning,) = read("a " * 140, pronunciations={"a": "word " * 20})
    assert sum(len(piece.text) for piece in pieces) < MAX_GROWTH + 300
    assert "may add only" in warning


def test_ipa_is_written_as_the_voices_know_it():
    assert as_espeak("'græ.t͡ʃi:", "en") == "ɡɹˈætʃiː"
    assert as_espeak("təmˈATO", "en") == "təmˈeɪɾoʊ"
    assert as_espeak("ˈpero", "es") == "pˈero"


def test_a_marked_word_is_context_for_the_rules_and_is_never_changed_or_cut():
    text = 'Dr. <phoneme ph="liː">Dr. Lee. No</phoneme> paid **$5** to <sub alias="us">foo</sub>.'
    (piece,), _ = read(text, pronunciations={"foo": "bar"})
    assert [written for written, _ in piece.words] == [
        "Dr.",
        "Dr. Lee. No",
        "paid",
        "$5",
        "to",
        "foo.",
    ]
    assert piece.phonemes == [
        ["Doctor"],
        ["", "liː", ""],
        ["paid"],
        ["five dollars"],
        ["to"],
        ["us."],
    ]


def test_a_long_run_of_marked_words_is_cut_between_them():
    pieces, _ = read("x" + "[Lee](/liː/)" * 250)
    assert len(pieces) > 1
    assert "".join(piece.text for piece in pieces) == "x" + "Lee" * 250


def test_no_letters_are_reserved_for_marked_words():
    (piece,), warnings = read("\U00017000 Foo [Lee](/liː/)")
    assert (piece.text, warnings) == ("\U00017000 Foo Lee", set())

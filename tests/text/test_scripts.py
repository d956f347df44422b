"""A voice says the scripts of its language, and a text that is mostly in another is refused."""

import pytest

from omni_serve.batch.documents.book import read_book
from omni_serve.errors import InvalidRequest
from omni_serve.text.espeak import Pronouncer
from omni_serve.text.frontend import TaggedVoice, TextFrontend
from omni_serve.text.scripts import without_foreign_letters

GREEK = "Καλημέρα σας, τι κάνετε σήμερα το πρωί. "
ENGLISH = "That is how they greet you there in the morning. "
SAMPLES = {
    "am": "ሰላም ዓለም",
    "ar": "مرحبا بالعالم",
    "bn": "ওহে বিশ্ব",
    "cmn": "你好世界",
    "el": "Καλημέρα κόσμε",
    "gu": "નમસ્તે દુનિયા",
    "hi": "नमस्ते दुनिया",
    "hy": "Բարեւ աշխարհ",
    "ja": "こんにちは セーター",
    "ka": "გამარჯობა",
    "kk": "Сәлем әлем",
    "kn": "ನಮಸ್ಕಾರ ಜಗತ್ತು",
    "ko": "안녕 세상",
    "ml": "നമസ്കാരം",
    "my": "မင်္ဂလာပါ",
    "ne": "नमस्कार संसार",
    "or": "ନମସ୍କାର",
    "pa": "ਸਤਿ ਸ੍ਰੀ ਅਕਾਲ",
    "si": "ආයුබෝවන් ලෝකය",
    "sr": "Здраво свете",
    "ta": "வணக்கம்",
    "te": "నమస్కారం",
}


def reader(language="en", **options):
    return TextFrontend(
        language,
        takes_ipa=True,
        checks_script=True,
        find_voice=lambda name: TaggedVoice(name, name),
        **options,
    )


def read(text, language="en", **options):
    return [piece.text for piece in reader(language, **options).read(text, last=True)]


class EveryPhoneme:
    def __contains__(self, phoneme):
        return True


@pytest.mark.parametrize(("language", "text"), SAMPLES.items())
def test_a_script_is_spoken_by_its_languages_voice_and_refused_by_an_english_one(language, text):
    from piper.phonemize_espeak import EspeakPhonemizer

    espeak = EspeakPhonemizer()

    def phonemize(text):
        return " ".join(map("".join, espeak.phonemize(language, text)))

    assert read(text, language) == [text]
    phonemes, _, warnings = Pronouncer(phonemize, language, EveryPhoneme()).say(text, [])
    assert "".join(phonemes) == phonemize(text) != ""
    assert not warnings
    with pytest.raises(InvalidRequest, match="most of the text"):
        read(text)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (GREEK, "Greek script.*'en'.*el_GR-"),
        ("Hi. " + GREEK, "Greek script"),
        ("今天是2026年，天气很好。", "Han script.*zh_CN-"),
        ("નમસ્તે દુનિયા", r"Gujarati script.*\(gu\)"),
        ("བཀྲ་ཤིས་བདེ་ལེགས།", "Tibetan script.*No voice"),
    ],
)
@pytest.mark.parametrize("as_written", [False, True])
def test_a_refusal_names_the_script_and_a_voice_and_comes_before_any_piece(text, says, as_written):
    with pytest.raises(InvalidRequest, match=says):
        next(reader(as_written=as_written).read(text, last=True))


@pytest.mark.parametrize(
    "text",
    [
        "Hello, Владимир!",
        "Tokyo (東京都)",
        "π",
        "α + β = γ",
        GREEK * 30 + ENGLISH * 30,
        "[voice:el]" + GREEK,
        '<sub alias="Good morning">Καλημέρα σας</sub>',
        "[Καλημέρα](/kaliˈmera/)",
    ],
)
def test_names_quotations_symbols_and_directed_words_fail_nothing(text):
    assert read(text)


def test_greek_words_are_left_out_but_greek_symbols_are_named():
    assert without_foreign_letters("2π and 5 μm", "en") == ("2π and 5 μm", "")
    assert without_foreign_letters("Say το πρωί", "en") == ("Say        ", "τοπρωί")


def test_a_stream_is_refused_once_it_is_plainly_foreign():
    stream = reader(is_stream=True)
    assert list(stream.read(GREEK * 4)) == []
    with pytest.raises(InvalidRequest, match="Greek"):
        list(stream.read(GREEK))


def test_a_stream_that_opens_with_a_quotation_goes_on_once_its_own_words_come():
    stream = reader(is_stream=True)
    assert list(stream.read(GREEK)) == []
    assert [piece.text for piece in stream.read(ENGLISH)] == [GREEK.strip(), ENGLISH.strip()]


def test_a_paragraph_is_judged_with_its_book(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text(f"{GREEK}\n\n{ENGLISH * 2}", encoding="utf-8")
    assert read(read_book(path).paragraphs[0].parsed) == [GREEK.strip()]
    path.write_text(f"{GREEK * 2}\n\n{ENGLISH}", encoding="utf-8")
    with pytest.raises(InvalidRequest, match="Greek"):
        read(read_book(path).paragraphs[0].parsed)

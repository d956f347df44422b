"""A pipeline passes its model's own tags through to the talker."""

import pytest

from omni_serve.batch.documents.book import read_book
from omni_serve.engines import Context
from omni_serve.payload import Chunk
from omni_serve.server.speech.cutting import UtteranceSplitter
from omni_serve.text.frontend import TextFrontend
from omni_serve.types.request import Request
from stage_processors import cascade, qwen3_tts

TAGS = ["<laugh>", "<laugh_2>", "[clears throat]", "<|SAD|>", "(sighs)", "*gasp*", "[S1]"]


def said(pieces, module=cascade, tags=TAGS):
    args = module.thinker2talker.declaration.args(model_tags=tags)
    context = Context(Request(id="a"), args)
    chunks = [*(Chunk({"text": piece}) for piece in pieces), Chunk({}, last=True)]
    payloads = [payload for chunk in chunks for payload in module.thinker2talker(chunk, context)]
    return " ".join(payload["text"].strip() for payload in payloads)


@pytest.mark.parametrize("module", [cascade, qwen3_tts])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I paid $5 <laugh> for **it**.", "I paid five dollars <laugh> for it."),
        ("[S1] Well.[clears throat] No. <laugh_2>", "[S1] Well.[clears throat] No. <laugh_2>"),
        ("<|SAD|>Oh (sighs) *gasp* *no*.", "<|SAD|>Oh (sighs) *gasp* no."),
        ("<speak>Ha <laugh> ha.</speak>", "Ha <laugh> ha."),
        ("Go <cough> on `<laugh>` now.", "Go cough on laugh now."),
    ],
)
def test_listed_tags_arrive_as_written_however_the_text_is_cut(module, text, expected):
    assert said([text], module) == said(text, module) == expected


def said_of_parsed(texts):
    pieces = [p for text in texts for p in TextFrontend(model_tags=TAGS).read(text, last=True)]
    assert not any(text.warnings for text in texts)
    return " ".join(piece.text for piece in pieces)


@pytest.mark.parametrize("frame", ["{}", "<speak>{}</speak>"])
def test_tags_outlast_the_parsing_of_books_and_of_the_speech_socket(tmp_path, frame):
    spoken = "[S1] Ha <laugh> ha [clears throat] no (sighs) more."
    text = frame.format(spoken)
    for name in ("book.txt", "book.md"):
        (tmp_path / name).write_text(text)
        book = read_book(tmp_path / name, model_tags=TAGS)
        assert said_of_parsed([paragraph.parsed for paragraph in book.paragraphs]) == spoken

    splitter = UtteranceSplitter(
        "en", spoken_form=True, allows_plain_ipa=False, at_clauses=False, model_tags=TAGS
    )
    assert said_of_parsed([segment.parsed for segment in splitter.feed(text, last=True)]) == spoken


def test_a_tag_that_is_not_listed_is_markup():
    assert said(["Ha <laugh> ha."], tags=[]) == "Ha laugh ha."

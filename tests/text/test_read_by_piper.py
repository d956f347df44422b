"""Spans, refusals and the report of what was spoken, through real stages."""

import asyncio

import pytest

from omni_serve import AsyncOmni
from omni_serve.batch.documents.book import read_book
from omni_serve.errors import InvalidRequest

pytestmark = pytest.mark.models


def test_a_books_paragraphs_are_read_from_their_spans(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text(
        "<speak>\n\nSQL &amp; 2.[pause:2s]\n\n</speak>\n\n``` Hi ```\n\nΚαλημέρα", "utf-8"
    )

    async def read_all():
        omni = AsyncOmni("default")
        await omni.start(["talker", "vocoder"], warm_up=False)
        try:
            options = {"verbatim": True, "pronunciations": {"sql": "sequel", "unused": "x"}}
            with pytest.raises(InvalidRequest, match="Greek script"):
                await omni.stream("Καλημέρα", **options).result()
            with pytest.raises(InvalidRequest, match="parsed needs"):
                omni.stream("Hi.", parsed=read_book(path).paragraphs[0].parsed)
            return [
                await omni.stream(paragraph.text, parsed=paragraph.parsed, **options).result()
                for paragraph in read_book(path).paragraphs
            ]
        finally:
            await omni.close()

    ssml, fenced, quotation = asyncio.run(read_all())
    assert (ssml.spoken_text, ssml.pronunciations) == ("sequel and two.", {"sql": "sequel"})
    assert len(ssml.audio) > 2.5 * ssml.sample_rate
    assert (fenced.spoken_text, fenced.pronunciations) == ("Hi", {})
    assert quotation.warnings == ["the voice cannot say 'Καλημέρα'"]

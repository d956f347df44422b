"""`run --verify` from end to end, with the real Piper and Whisper."""

import json

import pytest

from omni_serve.cli import main

SKIPPING_PROCESSOR = """
from omni_serve.engines import processor
from stage_processors.cascade import CascadeArgs, thinker2talker

@processor(needs=["text"], gives=["text", "pause", "words"], args=CascadeArgs, reads_aloud=True)
def skip(chunk, context):
    for piece in thinker2talker(chunk, context):
        if "always" in piece["text"] or ("kettle" in piece["text"] and context.request.seed == 7):
            del piece["words"][2:6]
            piece["text"] = " ".join(spoken for _, spoken in piece["words"])
        yield piece
"""
BOOK = """The sea was calm. [pause:4s] Siobhan left Worcester in 1906.

The kettle had just begun to whistle when the doorbell rang.

He had always wanted to see the old town by night.
"""


@pytest.mark.models
def test_a_skip_is_made_again_and_one_that_stays_is_listed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "skipping.py").write_text(SKIPPING_PROCESSOR)
    (tmp_path / "book.md").write_text(BOOK)
    flags = ["run", "--document=book.md", "--output-wav=work", "--join=book.m4b", "--seed=7"]
    assert main([*flags, "--verify", "--set=talker.input.processor=skipping.py:skip"]) == 0

    lines = (tmp_path / "work/manifest.jsonl").read_text().splitlines()
    sound, mended, faulty = map(json.loads, lines)
    assert (sound["seed"], sound["verification"]) == (7, {"takes": 1, "faults": []})
    assert mended["seed"] != 7 and mended["verification"] == {"takes": 2, "faults": []}
    assert faulty["verification"]["takes"] == 4
    seconds = int(sound["seconds"] + mended["seconds"] + 1.2)
    places = [f'book.m4b at 00:{seconds + late}: "always wanted to see"' for late in (0, 1)]
    printed = capsys.readouterr().out
    assert any(place in printed for place in places), printed

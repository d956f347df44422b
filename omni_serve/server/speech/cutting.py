"""Cuts a directed text into texts that each make sense as a request of their own."""

import html
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from omni_serve.server.speech.bodies import Config
from omni_serve.text.direction import Change, Pause
from omni_serve.text.script import Script
from omni_serve.text.segmenter import Segmenter

CLAUSE_WORDS = 2


@dataclass(frozen=True)
class Part:
    input: str
    """With the pauses before it, and the voice that an earlier tag chose."""
    shown: str


class Cutter:
    def __init__(self, config: Config, language: str, warn: Callable[[str], None]) -> None:
        segmenter = Segmenter(
            language,
            code_blocks=config.spoken_form,
            first_clause_words=CLAUSE_WORDS if config.split_granularity == "clause" else None,
            every_clause=True,
        )
        # Whether a voice may speak is for each request to say.
        self._script = Script(
            segmenter, warn, lambda _: True, bool(config.allow_voice_tags), not config.spoken_form
        )
        self._voice = self._pauses = ""

    def feed(self, text: str, last: bool = False) -> Iterator[Part]:
        fill = self._script.filled
        for found in self._script.feed(text, last):
            if isinstance(found, Pause):
                self._pauses += f"[pause:{found.seconds:g}s]"
            elif isinstance(found, Change):
                self._voice = f'<voice name="{html.escape(found.voice)}">' if found.voice else ""
            elif found.code != "inside" and found.text.strip():  # Of code only the fence is noted.
                # What followed it decides its pause.
                said = found.text + {"sentence": " ", "line": "\n"}.get(found.end, "")
                before, self._pauses = self._voice + self._pauses, ""
                shown = fill(found.text, lambda span: span.written)
                yield Part(before + fill(said, lambda span: span.source), shown)
        if last and self._pauses:
            yield Part(self._pauses, "")

"""Stage-input processors: functions that turn one stage's chunks into the next one's input."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from omni_serve.config.schema import Section
from omni_serve.engines.base import Abilities
from omni_serve.payload import Chunk, Payload
from omni_serve.types.request import Request
from omni_serve.types.results import SpokenPiece

MAX_WARNINGS = 30
_MAX_WARNING_CHARS = 300


@dataclass
class Context:
    """What a processor knows about one request. It lasts from the first chunk to the last."""

    request: Request
    args: Any = None
    """The stage's `processor_args`, validated by the processor's `args` schema."""
    language: str | None = None
    """The language of the request's voice, such as "de", if the stage's engine knows it."""
    state: dict[str, Any] = field(default_factory=dict)
    """Whatever the processor keeps from one chunk to the next."""
    abilities: Abilities = field(default_factory=Abilities)
    """The abilities of the stage's engine."""
    language_of: Callable[[str], str | None] = lambda voice: None
    """Gives the language of a voice that a tag names: the engine's `language_after_change`."""
    warnings: list[str] = field(default_factory=list)
    silence: float = 0.0
    """The seconds of pause that the text has asked for. Admission does not take them for speech."""
    spoken: list[SpokenPiece] = field(default_factory=list)
    """What the talker has been given to say. It becomes the result's `spoken_text`."""
    region: str = ""
    """The country of the request's voice, such as "GB", if the stage's engine knows it."""

    @property
    def locale(self) -> str | None:
        """The language and the region as one tag, such as "en-GB"."""
        if self.language and self.region:
            return f"{self.language}-{self.region}"
        return self.language

    def set_locale(self, tag: str | None) -> None:
        if tag:
            self.language, _, self.region = tag.partition("-")

    def warn(self, warning: str) -> None:
        """Add to the result's `warnings`: each once, and only the first `MAX_WARNINGS`."""
        warning = warning[:_MAX_WARNING_CHARS].encode(errors="backslashreplace").decode()
        if warning in self.warnings:
            return
        if len(self.warnings) < MAX_WARNINGS:
            self.warnings.append(warning)
        elif len(self.warnings) == MAX_WARNINGS:
            self.warnings.append("further warnings are left out")


Processor = Callable[[Chunk, Context], Iterable[Payload]]
ProcessorT = TypeVar("ProcessorT", bound=Processor)


@dataclass(frozen=True)
class Declaration:
    """What the `processor` decorator records about a function."""

    needs: tuple[str, ...] | None = None
    """The source's fields that it reads; only these are sent to it. None means all of them."""
    gives: tuple[str, ...] | None = None
    """The fields that it yields. With None, they are not checked before the start."""
    args: type[Section] = Section
    """The schema of the stage's `processor_args`."""
    reads_aloud: bool = False
    """Whether it passes its chunks, unchanged, to `omni_serve.engines.reading.read_aloud`.

    Its `pronunciations` argument then applies to its input text, and it takes parsed spans.
    """
    sees_pauses: bool = False
    """Whether it also gets a chunk for each pause, at which it must yield all that it holds."""


def processor(
    *,
    needs: Iterable[str],
    gives: Iterable[str] | None = None,
    args: type[Section] = Section,
    reads_aloud: bool = False,
    sees_pauses: bool = False,
) -> Callable[[ProcessorT], ProcessorT]:
    """Declare a processor's fields, so that a pipeline which cannot work is refused at once."""
    given_fields = None
    if gives is not None:
        given_fields = tuple(gives)
    declaration = Declaration(tuple(needs), given_fields, args, reads_aloud, sees_pauses)

    def declare(function: ProcessorT) -> ProcessorT:
        vars(function)["declaration"] = declaration
        return function

    return declare


def declaration_of(function: Processor) -> Declaration:
    """Return the function's declaration, or the defaults if it was not decorated."""
    return getattr(function, "declaration", Declaration())

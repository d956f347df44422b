"""Stage-input processors: functions that turn one stage's chunks into the next one's input."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from omni_serve.config.schema import Section
from omni_serve.engines.base import Abilities
from omni_serve.payload import Chunk, Payload
from omni_serve.types.request import Request

MAX_WARNINGS = 30
_WARNING_CHARS = 300


@dataclass
class Context:
    """One request's view. It lasts from the request's first chunk to its last."""

    request: Request
    args: Any = None
    """The stage's `processor_args`, validated by the processor's `args` schema."""
    language: str | None = None
    """The language of the request's voice, such as "de", if the stage's engine knows it."""
    state: dict[str, Any] = field(default_factory=dict)
    abilities: Abilities = field(default_factory=Abilities)
    """Those of the stage's engine."""
    language_of: Callable[[str], str | None] = lambda voice: None
    """That engine's `language_after_change`."""
    warnings: list[str] = field(default_factory=list)
    silence: float = 0.0
    """The seconds of pause that the text has asked for. Admission does not take them for speech."""

    def warn(self, warning: str) -> None:
        """Add to the result's `warnings`: each once, and only the first `MAX_WARNINGS`."""
        warning = warning[:_WARNING_CHARS].encode(errors="backslashreplace").decode()
        if warning not in self.warnings and len(self.warnings) <= MAX_WARNINGS:
            full = len(self.warnings) == MAX_WARNINGS
            self.warnings.append("further warnings are left out" if full else warning)


Processor = Callable[[Chunk, Context], Iterable[Payload]]
P = TypeVar("P", bound=Processor)


@dataclass(frozen=True)
class Declaration:
    needs: tuple[str, ...] | None = None
    """The source's fields that it reads; only these are sent to it. None: all of them."""
    gives: tuple[str, ...] | None = None
    """The fields that it yields. None: not checked before the start."""
    args: type[Section] = Section


def processor(
    *, needs: Iterable[str], gives: Iterable[str] | None = None, args: type[Section] = Section
) -> Callable[[P], P]:
    """Declare a processor's fields, so that a pipeline which cannot work is refused at once."""
    declaration = Declaration(tuple(needs), None if gives is None else tuple(gives), args)

    def declare(function: P) -> P:
        vars(function)["declaration"] = declaration
        return function

    return declare


def declaration_of(function: Processor) -> Declaration:
    return getattr(function, "declaration", Declaration())

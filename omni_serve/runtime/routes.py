"""Which stages a request passes through, and which fields travel between them."""

from collections.abc import Collection
from dataclasses import dataclass

from omni_serve.config import plugins
from omni_serve.engines.processor import declaration_of
from omni_serve.types.prompt import OPTIONS
from omni_serve.types.schema import Pipeline

CALLER_READS = {
    "text": frozenset(
        {"text", "token_ids", "reasoning", "tool_calls", "warnings"}
        | {"prompt_tokens", "completion_tokens"}
    ),
    "audio": frozenset({"audio", "sample_rate", "words", "warnings"}),
    "transcript": frozenset({"segments", "language", "language_name", "seconds", "warnings"}),
}


@dataclass(frozen=True)
class Hop:
    stage: str
    source: str | None
    """None: this is where the prompt enters."""
    needs: frozenset[str]
    wanted: frozenset[str]
    output: str | None
    resume: str


class Routes:
    def __init__(self, pipeline: Pipeline) -> None:
        self._stages = pipeline.stages
        self.outputs: dict[str, str] = {s.output: n for n, s in self._stages.items() if s.output}
        listener = self.outputs.get("transcript")
        self.prompt_entry = next((name for name in self._stages if name != listener), None)
        """Where a prompt with nothing to transcribe enters. None: there is only a listener."""
        self.transcribes_prompts = listener is not None and any(
            stage.input.source == listener for stage in self._stages.values()
        )
        self._declared: dict[str, frozenset[str]] = {}
        self._needs: dict[str, frozenset[str]] = {}
        self._resume: dict[str, str] = {}
        for name, stage in self._stages.items():
            engine = plugins.load_engine(stage.engine)
            self._declared[name] = frozenset(engine.declare(stage))
            self._resume[name] = engine.resume
            needs: Collection[str] | None = engine.inputs or None
            if stage.input.processor:
                needs = declaration_of(plugins.load_processor(stage.input.processor)).needs
            everything = self._declared.get(stage.input.source or "", frozenset({"text"}))
            if listener is not None and stage.input.source == listener:
                everything &= {"messages", *OPTIONS}  # the prompt, as if it had come directly
            self._needs[name] = everything if needs is None else frozenset(needs)

    def text_entry(self) -> str | None:
        """The stage that can be handed verbatim text as though a thinker had written it."""
        for name in self._ancestry(self.outputs.get("audio"), self.prompt_entry):
            source = self._stages[name].input.source
            if source == self.outputs.get("text") and self._needs[name] == {"text"}:
                return name
        return None

    def route(self, outputs: Collection[str], entry: str | None = None) -> list[Hop]:
        """The stages that make `outputs`, sources first, starting at `entry` if one is given."""
        used = {name for kind in outputs for name in self._ancestry(self.outputs[kind], entry)}
        hops = []
        for name, stage in self._stages.items():
            if name not in used:
                continue
            output = stage.output if stage.output in outputs else None
            wanted = CALLER_READS[output] & self._declared[name] if output else frozenset()
            readers = [other for other in used if self._stages[other].input.source == name]
            wanted = wanted.union(*(self._needs[reader] for reader in readers))
            source = None if name == entry else stage.input.source
            hops.append(Hop(name, source, self._needs[name], wanted, output, self._resume[name]))
        return hops

    def _ancestry(self, name: str | None, entry: str | None = None) -> list[str]:
        names = []
        while name is not None:
            names.append(name)
            name = None if name == entry else self._stages[name].input.source
        return names

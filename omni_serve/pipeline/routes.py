"""Which stages a request passes through, and which fields travel between them."""

from collections.abc import Collection
from dataclasses import dataclass

from omni_serve.config.schema import Pipeline
from omni_serve.engines.processor import declaration_of
from omni_serve.pipeline import plugins
from omni_serve.types.prompt import OPTIONS

CLIENT_FIELDS = {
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


@dataclass(frozen=True)
class Branch:
    """One way to audio."""

    name: str
    """That of its last stage."""
    stages: tuple[str, ...]
    own: frozenset[str]
    """The stages that nothing else needs."""
    speak: str | None
    """Where text to read aloud enters."""


class Routes:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._stages = pipeline, pipeline.stages
        self.tasks = tasks = pipeline.tasks
        self.outputs = frozenset(stage.output for stage in self._stages.values() if stage.output)
        self.transcribes_prompts = bool(tasks.chat and self._stages[tasks.chat].input.source)
        speak = [*(tasks.speak or ()), None]
        self.branches = sorted(
            map(self._branch, pipeline.giving("audio")), key=lambda b: speak.index(b.speak)
        )
        self._declared: dict[str, frozenset[str]] = {}
        self._needs: dict[str, frozenset[str]] = {}
        self._resume: dict[str, str] = {}
        for name, stage in self._stages.items():
            engine = plugins.load_engine(stage.engine)
            self._declared[name] = frozenset(engine.declare(stage))
            self._resume[name] = engine.resume
            self._needs[name] = plugins.fields_in(pipeline, name)
            if name == tasks.chat and self.transcribes_prompts and plugins.needs_of(stage) is None:
                self._needs[name] &= {"messages", *OPTIONS}  # as if the prompt had come directly

    def route(
        self, outputs: Collection[str], entry: str | None = None, branch: Branch | None = None
    ) -> list[Hop]:
        """The stages that make `outputs`, sources first, starting at `entry` if one is given."""
        ends = {self._pipeline.giving(kind)[0]: kind for kind in outputs if kind != "audio"}
        if "audio" in outputs:
            ends[(branch or self.branches[0]).name] = "audio"
        paths = map(self._pipeline.path_to, ends)
        used = {n for path in paths for n in path[path.index(entry) if entry in path else 0 :]}
        hops = []
        for name in (name for name in self._stages if name in used):
            output = ends.get(name)
            wanted = CLIENT_FIELDS[output] & self._declared[name] if output else frozenset()
            readers = [other for other in used if self._stages[other].input.source == name]
            wanted = wanted.union(*(self._needs[reader] for reader in readers))
            source = None if name == entry else self._stages[name].input.source
            hops.append(Hop(name, source, self._needs[name], wanted, output, self._resume[name]))
        return hops

    def reads_aloud(self, stage: str) -> bool:
        """Whether the stage's processor declares `reads_aloud`, and so takes parsed spans."""
        processor = self._stages[stage].input.processor
        if not processor:
            return False
        return declaration_of(plugins.load_processor(processor)).reads_aloud

    def _branch(self, name: str) -> Branch:
        path_to = self._pipeline.path_to
        others = [other for other, stage in self._stages.items() if stage.output and other != name]
        path = path_to(name)
        speak = next((step for step in path if step in (self.tasks.speak or ())), None)
        return Branch(name, tuple(path), frozenset(path).difference(*map(path_to, others)), speak)

"""Works out which stages a request passes through, and which fields travel between them."""

from collections.abc import Collection
from dataclasses import dataclass

from omni_serve.config.schema import Pipeline
from omni_serve.engines.processor import declaration_of
from omni_serve.pipeline import plugins
from omni_serve.types.prompt import CHAT_OPTIONS

CLIENT_FIELDS = {
    "text": frozenset(
        {
            "text",
            "token_ids",
            "reasoning",
            "tool_calls",
            "warnings",
            "prompt_tokens",
            "completion_tokens",
        }
    ),
    "audio": frozenset({"audio", "sample_rate", "words", "warnings"}),
    "transcript": frozenset(
        {
            "segments",
            "language",
            "language_name",
            "seconds",
            "transcribed_seconds",
            "damage",
            "warnings",
        }
    ),
}
"""The fields that the client is given, for each kind of a stage's `output`."""


@dataclass(frozen=True)
class Hop:
    """One stage on a request's route."""

    stage: str
    source: str | None
    """The stage that feeds it. It is None where the prompt enters."""
    input_fields: frozenset[str]
    """The fields of its source's output that the router sends it."""
    wanted: frozenset[str]
    """The fields of its own output that a later stage or the client reads."""
    output: str | None
    """What it gives the client of this request: "text", "audio", "transcript" or nothing."""
    resume: str
    """Its engine's `resume`."""


@dataclass(frozen=True)
class Branch:
    """A chain of stages that ends in audio. A request's voice chooses among several."""

    name: str
    """The name of its last stage."""
    stages: tuple[str, ...]
    exclusive_stages: frozenset[str]
    """Those of its stages that no other output needs."""
    reading_stage: str | None
    """The stage at which text to read aloud enters, if the branch can read."""


class Routes:
    """The routes through one pipeline, computed from its engines' declarations."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._stages = pipeline.stages
        self.tasks = pipeline.tasks
        self.outputs = frozenset(stage.output for stage in self._stages.values() if stage.output)
        chat = self.tasks.chat
        self.transcribes_prompts = bool(chat and self._stages[chat].input.source)
        """Whether an ASR stage stands before the thinker, so that a prompt may have audio."""

        branches = [self._branch(name) for name in pipeline.stages_with_output("audio")]
        entries = [*(self.tasks.speak or ()), None]
        self.branches = sorted(branches, key=lambda branch: entries.index(branch.reading_stage))
        """The branches in the order of `tasks.speak`, with those that cannot read at the end."""

        self._output_fields: dict[str, frozenset[str]] = {}
        self._input_fields: dict[str, frozenset[str]] = {}
        self._resume: dict[str, str] = {}
        for name, stage in self._stages.items():
            engine = plugins.load_engine(stage.engine)
            self._output_fields[name] = frozenset(engine.declare(stage))
            self._input_fields[name] = plugins.input_fields(pipeline, name)
            self._resume[name] = engine.resume
            if name == chat and self.transcribes_prompts and plugins.declared_inputs(stage) is None:
                # The thinker gets from the ASR stage only what it would get from a direct prompt.
                self._input_fields[name] &= {"messages", *CHAT_OPTIONS}

    def route(
        self, outputs: Collection[str], entry: str | None = None, branch: Branch | None = None
    ) -> list[Hop]:
        """The stages that make `outputs`, sources first, starting at `entry` if one is given."""
        output_of: dict[str, str] = {}
        for output in outputs:
            if output == "audio":
                last_stage = (branch or self.branches[0]).name
            else:
                last_stage = self._pipeline.stages_with_output(output)[0]
            output_of[last_stage] = output

        used: set[str] = set()
        for last_stage in output_of:
            path = self._pipeline.path_to(last_stage)
            if entry in path:
                path = path[path.index(entry) :]
            used.update(path)

        hops = []
        for name in self._stages:
            if name in used:
                hops.append(self._hop(name, output_of.get(name), used, is_entry=name == entry))
        return hops

    def reads_aloud(self, stage: str) -> bool:
        """Whether the stage's processor declares `reads_aloud`, and so takes parsed spans."""
        processor = self._stages[stage].input.processor
        if not processor:
            return False
        return declaration_of(plugins.load_processor(processor)).reads_aloud

    def _hop(self, name: str, output: str | None, used: set[str], is_entry: bool) -> Hop:
        wanted: frozenset[str] = frozenset()
        if output:
            wanted = CLIENT_FIELDS[output] & self._output_fields[name]
        for other in used:
            if self._stages[other].input.source == name:
                wanted |= self._input_fields[other]
        source = None if is_entry else self._stages[name].input.source
        return Hop(name, source, self._input_fields[name], wanted, output, self._resume[name])

    def _branch(self, name: str) -> Branch:
        path = self._pipeline.path_to(name)
        exclusive = frozenset(path)
        for other, stage in self._stages.items():
            if stage.output and other != name:
                exclusive = exclusive.difference(self._pipeline.path_to(other))
        reading_stage = next((stage for stage in path if stage in (self.tasks.speak or ())), None)
        return Branch(name, tuple(path), exclusive, reading_stage)

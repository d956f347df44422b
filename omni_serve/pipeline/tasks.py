"""Decides at which stage each kind of request enters a pipeline.

The file's `tasks` are checked, and those that it leaves out are inferred from the graph of stages.
No later code infers them again.
"""

from pathlib import Path

from omni_serve.config.schema import Pipeline, Stage, Tasks
from omni_serve.pipeline.document import Document, Origin, suggest
from omni_serve.pipeline.plugins import declared_inputs, input_fields, load_engine


def with_tasks(pipeline: Pipeline, document: Document | None = None) -> Pipeline:
    """Return the pipeline with all its `tasks` set. One built in Python has no `document`."""
    if document is None:
        document = Document({}, {(): Origin("the Pipeline", Path.cwd())})
    _check_stage_names(pipeline, document)
    asr = _transcribe_stage(pipeline, document)
    chat = _chat_stage(pipeline, asr, document)
    speak = _speak_stages(pipeline, asr, chat, document)
    return pipeline.model_copy(update={"tasks": Tasks(transcribe=asr, chat=chat, speak=speak)})


def with_spare_asr(pipeline: Pipeline) -> Pipeline:
    """Return the pipeline with Whisper added, if it has no ASR stage.

    No task names the new stage, so it transcribes neither prompts nor voices, and the pipeline
    speaks exactly as it did without it.
    """
    if pipeline.stages_with_output("transcript"):
        return pipeline
    name = "listener"
    while name in pipeline.stages:
        name += "_"
    model = load_engine("whisper").default_model
    asr = Stage(engine="whisper", model=model, output="transcript")
    return pipeline.model_copy(update={"stages": {**pipeline.stages, name: asr}})


def _check_stage_names(pipeline: Pipeline, document: Document) -> None:
    for task, names in pipeline.tasks:
        if isinstance(names, str):
            names = [names]
        for name in names or ():
            if name not in pipeline.stages:
                hint = suggest(name, pipeline.stages)
                message = f"there is no stage {name!r}. {hint} null infers it"
                raise document.error(("tasks", task), message)


def _transcribe_stage(pipeline: Pipeline, document: Document) -> str | None:
    asr = next(iter(pipeline.stages_with_output("transcript")), None)
    if pipeline.tasks.transcribe not in (None, asr):
        raise document.error(("tasks", "transcribe"), "that stage has no `output: transcript`")
    return asr


def _chat_stage(pipeline: Pipeline, asr: str | None, document: Document) -> str | None:
    """The stage that answers prompts. It is fed by the request itself, or by the ASR stage."""
    first_stages = []
    for name, stage in pipeline.stages.items():
        if name != asr and stage.input.source in (None, asr):
            first_stages.append(name)
    thinkers = [name for name in first_stages if _is_thinker(pipeline, name)]

    chat = pipeline.tasks.chat
    if chat and chat not in thinkers:
        reads_text = declared_inputs(pipeline.stages[chat]) == {"text"}
        if chat not in first_stages or reads_text:
            raise document.error(("tasks", "chat"), "that stage reads text or codes, not a prompt")
    chat = chat or next(iter(thinkers), None)
    if not chat:
        return None

    for name in first_stages:
        only_reads_aloud = name not in thinkers and name in (pipeline.tasks.speak or ())
        if name != chat and not only_reads_aloud:
            message = f"only one stage gets the prompt, and {chat} does"
            raise document.error(("stages", name), f"needs `input: {{from: ...}}`: {message}")
    return chat


def _is_thinker(pipeline: Pipeline, name: str) -> bool:
    """Whether a first stage answers a prompt. If it does not, it reads text aloud."""
    if any(
        name in pipeline.path_to(text_stage) for text_stage in pipeline.stages_with_output("text")
    ):
        return True
    if input_fields(pipeline, name) != {"text"}:
        return True
    stage = pipeline.stages[name]
    engine = load_engine(stage.engine)
    writes_text = "text" in engine.declare(stage) and declared_inputs(stage) is None
    return writes_text or "messages" in engine.abilities.prompts


def _speak_stages(
    pipeline: Pipeline, asr: str | None, chat: str | None, document: Document
) -> list[str]:
    """The stages at which text to read aloud enters, one for each branch."""
    text_readers = []
    for name in pipeline.stages:
        if name not in (chat, asr) and input_fields(pipeline, name) == {"text"}:
            text_readers.append(name)

    # On each branch it is the stage that reads the reply's text, or else the thinker itself.
    text_source = next(iter(pipeline.stages_with_output("text")), chat)
    paths = [pipeline.path_to(name) for name in pipeline.stages_with_output("audio")]
    inferred = []
    for path in paths:
        entry = chat
        for name in path:
            if name in text_readers and pipeline.stages[name].input.source in (text_source, None):
                entry = name
                break
        if entry and entry not in inferred:
            inferred.append(entry)
    if pipeline.tasks.speak is None:
        return inferred

    for name in pipeline.tasks.speak:
        if not any(name in path for path in paths):
            raise document.error(("tasks", "speak"), f"{name} leads to no `output: audio`")
        prompts = load_engine(pipeline.stages[name].engine).abilities.prompts
        is_thinker_that_reads = name == chat and "text" in prompts
        if name not in text_readers and name not in inferred and not is_thinker_that_reads:
            raise document.error(("tasks", "speak"), f"{name} does not take plain text")
    return pipeline.tasks.speak

"""Where each kind of request enters a pipeline. Nothing after this module infers that."""

from pathlib import Path

from omni_serve.config.schema import Pipeline, Tasks
from omni_serve.pipeline.document import Document, Origin, nearest
from omni_serve.pipeline.plugins import fields_in, load_engine, needs_of


def with_tasks(pipeline: Pipeline, document: Document | None = None) -> Pipeline:
    """`document` is None for a pipeline that was built in Python."""
    document = document or Document({}, {(): Origin("the Pipeline", Path.cwd())})
    return pipeline.model_copy(update={"tasks": _settled(pipeline, document)})


def _settled(pipeline: Pipeline, document: Document) -> Tasks:
    """Those that the file declares, checked, and the others as the graph implies them."""
    stages, given = pipeline.stages, pipeline.tasks
    for task, names in given:
        for name in [names] if isinstance(names, str) else names or ():
            if name not in stages:
                message = f"there is no stage {name!r}. {nearest(name, stages)} null infers it"
                raise document.error(("tasks", task), message)

    listener = next(iter(pipeline.giving("transcript")), None)
    if given.transcribe not in (None, listener):
        raise document.error(("tasks", "transcribe"), "that stage has no `output: transcript`")

    first = [n for n in stages if n != listener and stages[n].input.source in (None, listener)]
    thinkers = [name for name in first if _thinks(pipeline, name)]
    reads_text = given.chat and needs_of(stages[given.chat]) == {"text"}
    if given.chat and given.chat not in thinkers and (given.chat not in first or reads_text):
        raise document.error(("tasks", "chat"), "that stage reads text or codes, not a prompt")
    chat = given.chat or next(iter(thinkers), None)
    for name in first:
        if chat and name != chat and (name in thinkers or name not in (given.speak or ())):
            message = f"only one stage gets the prompt, and {chat} does"
            raise document.error(("stages", name), f"needs `input: {{from: ...}}`: {message}")

    writer = next(iter(pipeline.giving("text")), chat)
    readers = [
        name
        for name, stage in stages.items()
        if name not in (chat, listener) and fields_in(pipeline, name) == {"text"}
    ]
    paths = [pipeline.path_to(name) for name in pipeline.giving("audio")]
    entries = [
        next((n for n in path if n in readers and stages[n].input.source in (writer, None)), chat)
        for path in paths
    ]
    for name in given.speak or ():
        takes = load_engine(stages[name].engine).abilities.prompts
        if not any(name in path for path in paths):
            raise document.error(("tasks", "speak"), f"{name} leads to no `output: audio`")
        if name not in (*readers, *entries) and not (name == chat and "text" in takes):
            raise document.error(("tasks", "speak"), f"{name} does not take plain text")
    speak = list(dict.fromkeys(filter(None, entries))) if given.speak is None else given.speak
    return Tasks(transcribe=listener, chat=chat, speak=speak)


def _thinks(pipeline: Pipeline, name: str) -> bool:
    """Whether a first stage answers a prompt. If not, it reads text aloud."""
    stage = pipeline.stages[name]
    engine = load_engine(stage.engine)
    if any(name in pipeline.path_to(writer) for writer in pipeline.giving("text")):
        return True
    if fields_in(pipeline, name) != {"text"}:
        return True
    writes = "text" in engine.declare(stage) and needs_of(stage) is None
    return writes or "messages" in engine.abilities.prompts

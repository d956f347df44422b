"""Drives an engine in this process, as a stage loop would."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from omni_serve.config.schema import Stage
from omni_serve.engines import Job, Setup
from omni_serve.errors import InvalidRequest
from omni_serve.payload import per_request
from omni_serve.payload.extract import extract
from omni_serve.types.request import Request


@dataclass
class Run:
    chunks: list = field(default_factory=list)
    marks: list = field(default_factory=list)
    finish_reason: str | None = None
    error: Exception | None = None

    def joined(self, name):
        return [item for chunk in self.chunks for item in chunk.get(name, ())]

    @property
    def text(self):
        return "".join(self.joined("text"))


def build(engine_class, model, **stage):
    stage = Stage(**{"engine": "x", "model": str(model), "dtype": "float32", **stage})
    return engine_class(Setup("stage", stage))


def drive(engine, inputs, *, batch=8, every=0, sent=(), batches=None, **options):
    """`inputs` has a list of payloads per request. One more request joins `every` few steps.

    An option's value may be a list, with an item per request. A prompt that is refused raises.
    """
    declared = engine.declare(engine.setup.stage)
    waiting, queues, runs, steps = list(enumerate(inputs)), {}, defaultdict(Run), 0
    background_tasks = getattr(engine, "background_tasks", ())
    while waiting or queues:
        while waiting and (waiting[0][0] * every <= steps or not queues):
            index, payloads = waiting.pop(0)
            own = {k: v[index] if isinstance(v, list) else v for k, v in options.items()}
            queues[str(index)] = [*payloads, None]
            engine.open(Job(Request(id=str(index), **own), frozenset(declared), sent))
        for id, queue in queues.items():
            while queue and (queue[0] is None or engine.hungry(id)):
                payload = queue.pop(0)
                engine.end(id) if payload is None else engine.add(id, payload)
        while any(id in background_tasks and not background_tasks.ready(id) for id in queues):
            time.sleep(0.001)
        prepared = [id for id in queues if id in background_tasks]
        ids = engine.select([id for id in queues if engine.ready(id)][:batch], 1)
        assert ids, "no request is ready"
        if batches is not None:
            batches.append(ids)
        output, steps = engine.step(ids), steps + 1
        for id in prepared:
            if isinstance(output.failed.get(id), InvalidRequest):
                raise output.failed[id]
        first = [id for id in output.ids if not runs[id].chunks and not sent]
        owned = {n: per_request(f.when) if output.emitted else f for n, f in declared.items()}
        cut = extract("stage", owned, output.ids, output.fields, output.rows, first=first)
        for id, payload in cut.items():
            assert isinstance(payload, dict), payload
            runs[id].chunks.append(payload)
            runs[id].marks.append(output.marks.get(id))
        for id in {*output.finished, *output.failed}:
            runs[id].finish_reason, runs[id].error = output.finished.get(id), output.failed.get(id)
            engine.drop(id)
            del queues[id]
    return [runs[str(index)] for index in range(len(inputs))]

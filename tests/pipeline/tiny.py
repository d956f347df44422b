"""Engines and processors that only declare: the loader never runs one."""

from omni_serve.config.schema import Section
from omni_serve.engines import Engine, processor
from omni_serve.payload import per_request


class WriterArgs(Section):
    hidden: bool = False
    vocabulary: str = ""


class Writer(Engine):
    Args = WriterArgs
    settings = Engine.settings | {"system_prompt"}
    default_model = "tiny/writer"

    @classmethod
    def declare(cls, stage):
        names = ["text", "hidden_states"] if stage.engine_args.get("hidden") else ["text"]
        return dict.fromkeys(names, per_request())


class Reader(Engine):
    inputs = ("text",)
    outputs = {"codes": per_request()}
    settings = frozenset({"model", "dtype"})
    dtypes = ("auto", "float32")
    model_from_source = True


class Singer(Engine):
    inputs = ("codes",)
    outputs = {"audio": per_request(), "sample_rate": per_request()}
    settings = frozenset()


class CutArgs(Section):
    longest: int = 10


@processor(needs=["text"], gives=["text"], args=CutArgs)
def cut(chunk, context):
    yield chunk.payload


@processor(needs=["hidden_states"], gives=["text"])
def project(chunk, context):
    yield chunk.payload


@processor(needs=["text"], gives=["texts"])
def misname(chunk, context):
    yield chunk.payload

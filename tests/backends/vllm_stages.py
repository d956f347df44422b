"""Starts pipelines whose thinker runs on vLLM's CPU build."""

import asyncio
import os
from contextlib import contextmanager

import psutil

from omni_serve import AsyncOmni


def on_cpu(**engine_args):
    """Overrides for the stage `thinker`."""
    engine_args = {"enforce_eager": True, "kv_cache_memory_bytes": 256 << 20, **engine_args}
    return {
        "thinker.python": os.environ["OMNI_SERVE_VLLM_PYTHON"],
        "thinker.devices": "cpu",
        "thinker.dtype": "float32",
        "thinker.threads": 1,
        # The model then runs in the engine's process: one interpreter less to start.
        "thinker.env.VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        **{f"thinker.engine_args.{key}": value for key, value in engine_args.items()},
    }


def text_only(model, **overrides):
    """AsyncOmni's arguments for a pipeline of one greedy stage on `vllm`."""
    overrides = {
        "talker": None,
        "vocoder": None,
        "voice": None,
        "voices": None,
        "thinker.engine": "vllm",
        "thinker.system_prompt": None,
        "thinker.sampling.temperature": 0.0,
        **overrides,
    }
    return "default", str(model), overrides


class Served:
    def __init__(self, omni, run):
        self.omni, self.run = omni, run

    def ask(self, prompt, **options):
        return self.ask_all([prompt], **options)[0]

    def ask_all(self, prompts, **options):
        async def one(prompt):
            async with self.omni.stream(prompt, **options) as stream:
                return await stream.result()

        async def together():
            return await asyncio.gather(*map(one, prompts))

        return self.run(together())

    @property
    def thinker(self):
        return self.omni.health()["stages"][0]["replicas"][0]

    def children(self):
        return psutil.Process(self.thinker["pid"]).children(recursive=True)


@contextmanager
def serving(*arguments):
    """On leaving, checks that vLLM's own processes end with the stage."""
    omni = AsyncOmni(*arguments)
    with asyncio.Runner() as runner:
        runner.run(omni.start())
        served = Served(omni, runner.run)
        try:
            yield served
            children = served.children()
        finally:
            runner.run(omni.close())
    assert children
    _, left = psutil.wait_procs(children, timeout=10)
    assert [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []

"""Front processes for test_ray.py. Each needs a process of its own, or a namespace."""

import asyncio
import json
import os
import signal
import subprocess
import sys

import numpy as np

from omni_serve import AsyncOmni
from omni_serve.errors import StageError
from tests.engines_for_tests import beeps

TEXT = " ".join(f"w{n}" for n in range(100))


async def crash_and_hang(config):
    overrides = {"launcher": "ray", "talker.engine_args.delay": 0.02, "supervision.hang_seconds": 3}
    async with AsyncOmni(config, overrides=overrides) as omni:
        audio = []
        async for delta in omni.stream(TEXT, modalities=["audio"]):
            audio.append(delta.audio)
            (talker,) = omni.health()["stages"][1]["replicas"]
            if blow := {10: signal.SIGKILL, 50: signal.SIGSTOP}.get(len(audio)):
                os.kill(talker["pid"], blow)
        whole = np.array_equal(np.concatenate(audio), beeps(TEXT))
        print(json.dumps({"whole": whole, "restarts": talker["restarts"]}), flush=True)
        await asyncio.sleep(600)


async def lose_a_node(config, address, namespace):
    overrides = {
        "launcher": "ray",
        "ray_address": address,
        "thinker.engine": "tests.engines_for_tests:ForgetfulWriter",
        "thinker.engine_args.delay": 0.05,
        "thinker.replicas": 2,
        "thinker.resources": {"seat": 1},
        "talker.resources": {"near": 0.5},
        "vocoder.resources": {"near": 0.5},
    }

    async def ending(stream, start=""):
        try:
            return "whole" if start + (await stream.result()).text == TEXT + " " else "wrong"
        except StageError as error:
            return str(error)

    async with AsyncOmni(config, overrides=overrides) as omni:
        streams = [omni.stream(TEXT, priority="batch") for _ in range(4)]
        starts = [(await anext(stream)).text for stream in streams]
        subprocess.run(["ip", "-n", namespace, "link", "set", "wire", "down"], check=True)
        endings = await asyncio.gather(*map(ending, streams, starts))
        print(json.dumps([*endings, await ending(omni.stream(TEXT))]))


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))

"""Tiny engines that exercise the runtime. What they make is a code, never speech.

The writer repeats its prompt a word a step. The beeper turns each word into a run of samples whose
value is the word's checksum, so a test can tell exactly what reached whom. Some words are orders:
`raise@STAGE`, `crash@STAGE`, `hang@STAGE`, `spin@STAGE`, `work@STAGE`,
`drift@STAGE` and `sleep@STAGE`.
"""

import os
import random
import time
import zlib
from collections import deque

import numpy as np
import yaml

from omni_serve.config.schema import Section
from omni_serve.engines import Abilities, Engine, Output, processor
from omni_serve.payload import per_request, shared

SAMPLES_PER_WORD = 2400


def beeps(text):
    codes = [zlib.crc32(word.encode()) % 1000 / 2000 for word in text.split()]
    return np.repeat(np.float32(codes), SAMPLES_PER_WORD)


class WordEngine(Engine):
    class Args(Section):
        delay: float = 0.0
        fail_to_start_if: str = ""

    def __init__(self, setup):
        super().__init__(setup)
        self.args = self.Args.model_validate(setup.stage.engine_args)
        if self.args.fail_to_start_if and os.path.exists(self.args.fail_to_start_if):
            raise RuntimeError("the weights are gone")
        self.words, self.ended = {}, set()

    def open(self, job):
        assert job.request.id not in self.words
        self.words[job.request.id] = deque()

    def end(self, id):
        self.ended.add(id)

    def ready(self, id):
        return bool(self.words[id]) or id in self.ended

    def drop(self, id):
        del self.words[id]
        self.ended.discard(id)

    def step(self, ids):
        if self.args.delay:
            time.sleep(self.args.delay)
        # It pops before it can raise, as a careless engine would.
        words = {id: self.obey(self.words[id].popleft()) for id in ids if self.words[id]}
        finished = {id: "stop" for id in ids if id in self.ended and not self.words[id]}
        return Output(list(words), self.fields(list(words.values())), finished=finished)

    def crash(self):
        os._exit(13)

    def obey(self, word):
        order, _, stage = word.partition("@")
        if stage != self.setup.name:
            return word
        if order == "raise":
            raise ValueError("told to raise")
        if order == "crash":
            self.crash()
        if order in ("hang", "sleep"):
            time.sleep(1000 if order == "hang" else 0.3)
        until = time.monotonic() + {"spin": 1000, "work": 2}.get(order, 0)
        while time.monotonic() < until:
            pass
        return str(random.random()) if order == "drift" else word


class Writer(WordEngine):
    outputs = {"text": per_request()}
    abilities = Abilities(prompts=frozenset({"messages"}))

    def add(self, id, payload):
        self.words[id] += payload["messages"][-1]["content"].split()

    def fields(self, words):
        return {"text": [word + " " for word in words]}


class Reader(WordEngine):
    """Stands where an ASR stage would: its "audio" is text, of which it hears a word a step."""

    outputs = {
        "segments": per_request(),
        "warnings": per_request(),
        "messages": per_request("sometimes"),
    }

    def add(self, id, payload):
        data = payload.get("file") or payload["messages"][-1]["content"][0]["data"]
        self.words[id] += data.decode().split()
        self.messages = [{"role": "user", "content": data.decode()}]

    def step(self, ids):
        output = super().step(ids)
        last = [id in output.finished for id in output.ids]
        output.fields["messages"] = [self.messages if is_last else None for is_last in last]
        return output

    def fields(self, words):
        return {
            "segments": [[{"text": f" {word}", "start": 0, "end": 0}] for word in words],
            "warnings": [["a word is unclear"] * (word == "mumble") for word in words],
        }


class ForgetfulWriter(Writer):
    resume = "never"


class Relay(WordEngine):
    """Resumes by marks and rests after every word, as a vocoder does after a sentence."""

    inputs = ("word",)
    outputs = {"word": per_request()}
    resume = "marks"

    def add(self, id, payload):
        self.words[id].append(payload["word"])

    def fields(self, words):
        return {"word": words}


class Beeper(Relay):
    outputs = {"audio": per_request(), "sample_rate": shared()}

    def step(self, ids):
        output = super().step(ids)
        output.resting = set(output.ids)
        return output

    def fields(self, words):
        return {"audio": [beeps(word) for word in words], "sample_rate": np.int64(24_000)}


class Talker(Relay):
    resume = "replay"

    def step(self, ids):
        output = super().step(ids)
        output.seconds = dict.fromkeys(output.ids, np.float64(SAMPLES_PER_WORD / 24_000))
        return output


@processor(needs=["text"], gives=["word"])
def split_words(chunk, context):
    text = context.state.get("rest", "") + chunk.payload.get("text", "")
    words = text.split()
    context.state["rest"] = words.pop() if words and text[-1] != " " and not chunk.last else ""
    for word in words:
        if word == "raise@processor":
            raise ValueError("told to raise")
        yield {"word": word}


def write_pipeline(folder):
    here = "tests.engines_for_tests"
    stages = {
        "thinker": {"engine": f"{here}:Writer", "output": "text"},
        "talker": {
            "engine": f"{here}:Talker",
            "input": {"from": "thinker", "processor": f"{here}:split_words"},
        },
        "vocoder": {"engine": f"{here}:Beeper", "input": {"from": "talker"}, "output": "audio"},
    }
    path = folder / "words.yaml"
    path.write_text(yaml.safe_dump({"stages": stages}, sort_keys=False))
    return path

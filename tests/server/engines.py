"""Engines that show what the server passed on. What they make is a code, never speech.

The parrot's reply is the last message, three characters a token; if that is "inspect", it is the
whole prompt and request as JSON. The whistler makes 0.2 s of a tone for each word.
"""

import json

import msgspec
import numpy as np

from omni_serve.backends.decoding.reply import ReplyParser
from omni_serve.backends.decoding.text_engine import PROMPTS
from omni_serve.engines import Abilities
from omni_serve.errors import InvalidRequest
from omni_serve.payload import per_request, shared
from tests.engines_for_tests import WordEngine

PITCH = {"low": 220, "high": 440}


class Recording(WordEngine):
    def __init__(self, setup):
        super().__init__(setup)
        self.requests = {}

    def open(self, job):
        super().open(job)
        self.requests[job.request.id] = job.request

    def drop(self, id):
        super().drop(id)
        del self.requests[id]


class Parrot(Recording):
    outputs = {
        name: per_request()
        for name in ("text", "reasoning", "tool_calls", "token_ids", "prompt_tokens")
    }
    abilities = Abilities(prompts=PROMPTS | {"image", "audio"})

    def add(self, id, payload):
        request, reply = self.requests[id], str(payload["messages"][-1]["content"])
        if reply == "refuse":
            raise InvalidRequest("told to refuse", "messages")
        if reply == "inspect":
            seen = {**payload, "request": msgspec.to_builtins(request)}
            self.words[id].append((json.dumps(seen, default=lambda data: data.hex()), "", []))
            return
        parser = ReplyParser("tools" in payload, False)
        self.words[id] += [parser.feed(reply[at : at + 3]) for at in range(0, len(reply), 3)]
        self.words[id].append(parser.feed("", last=True))

    def obey(self, word):
        return word

    def fields(self, words):
        return {
            "text": [parts[0] for parts in words],
            "reasoning": [parts[1] for parts in words],
            "tool_calls": [parts[2] for parts in words],
            "token_ids": [[7]] * len(words),
            "prompt_tokens": [5] * len(words),
        }


class Whistler(Recording):
    inputs = ("word",)
    outputs = {
        "audio": per_request(),
        "words": per_request(),
        "warnings": per_request(),
        "sample_rate": shared(),
    }
    abilities = Abilities(voices=tuple(PITCH), open_voices=True)

    def add(self, id, payload):
        self.words[id].append((payload["word"], self.requests[id]))

    def obey(self, word):
        return super().obey(word[0]), word[1]

    def fields(self, words):
        time = np.arange(4800, dtype=np.float32) / 24_000
        return {
            "audio": [
                (0.5 if request.spoken_form else 0.1)
                * np.sin(2 * np.pi * PITCH[request.voice] * time)
                for _, request in words
            ],
            "words": [[[word, 0.0, 0.2]] for word, _ in words],
            "warnings": [[] if word.isascii() else [f"cannot say {word}"] for word, _ in words],
            "sample_rate": 24_000,
        }

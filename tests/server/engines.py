"""Engines that show what the server passed on. What they make is a code, never speech.

The parrot's reply is the last message, three characters a token; if that is "inspect", it is the
whole prompt and request as JSON. The whistler makes 0.2 s of a tone for each word.
"""

import json

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from omni_serve.engines import Abilities
from omni_serve.errors import InvalidRequest
from omni_serve.generation.grammar.reply_parser import ReplyDelta, ReplyParser
from omni_serve.generation.text.engine import PROMPT_KEYS
from omni_serve.payload import per_request, shared
from omni_serve.types.voice import Voice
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
    abilities = Abilities(prompts=PROMPT_KEYS | {"image", "audio"})

    def add(self, id, payload):
        request, reply = self.requests[id], str(payload["messages"][-1]["content"])
        if reply == "refuse":
            raise InvalidRequest("told to refuse", "messages")
        if reply == "inspect":
            seen = {**payload, "request": msgspec.to_builtins(request)}
            self.words[id].append(ReplyDelta(json.dumps(seen, default=lambda data: data.hex())))
            return
        parser = ReplyParser("tools" in payload, False)
        self.words[id] += [parser.feed(reply[at : at + 3]) for at in range(0, len(reply), 3)]
        self.words[id].append(parser.feed("", last=True))

    def obey(self, word):
        return word

    def fields(self, words):
        return {
            "text": [delta.text for delta in words],
            "reasoning": [delta.reasoning for delta in words],
            "tool_calls": [delta.tool_calls for delta in words],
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


class Mimic(Whistler):
    """Whistles at the pitch of a voice's recording, and tells the rest of it in a warning."""

    abilities = Abilities(
        voice_kinds=frozenset({"recording"}), languages=("german",), needs_voice=True
    )

    def fields(self, words):
        fields = super().fields([(word, replace(r, voice="low")) for word, r in words])
        time = np.arange(4800, dtype=np.float32) / 24_000
        for at, (_, request) in enumerate(words):
            voice = request.voice_value or Voice()
            if voice.recording:
                pitch = np.abs(np.fft.rfft(voice.samples)).argmax() * 24_000 / len(voice.samples)
                fields["audio"][at] = 0.5 * np.sin(2 * np.pi * np.float32(pitch) * time)
            told = asdict(voice) | {"recording": None, "voice": request.voice}
            told = {
                key: value for key, value in told.items() if value != getattr(Voice(), key, None)
            }
            fields["warnings"][at] = [json.dumps(told)]
        return fields


class Designer(Mimic):
    abilities = Abilities(voice_kinds=frozenset({"description"}), needs_voice=True)


class Counter(Recording):
    """A listener that hears in any file only how many files it has been given."""

    outputs = {"segments": per_request(), "messages": per_request("sometimes")}
    count = 0

    def add(self, id, payload):
        self.count += 1
        self.words[id].append(f"file {self.count}")

    def fields(self, words):
        return {"segments": [[{"text": word, "start": 0.0, "end": 1.0}] for word in words]}

from omni_serve.engines import Abilities
from omni_serve.errors import InvalidRequest
from omni_serve.generation.text.engine import PROMPT_KEYS
from omni_serve.payload import per_request
from tests.engines_for_tests import WordEngine
from tests.server.engines import Parrot


class CrampedParrot(Parrot):
    """Deaf, and with a context that holds five words of "filler". Any token limit is reached."""

    abilities = Abilities(prompts=PROMPT_KEYS)

    def add(self, id, payload):
        if str(payload["messages"]).count("filler") > 5:
            raise InvalidRequest("the prompt is longer than the context", "messages")
        super().add(id, payload)

    def step(self, ids):
        output = super().step(ids)
        for id in output.finished:
            if "max_tokens" in self.requests[id].sampling:
                output.finished[id] = "length"
        return output


class RemoteParrot(Parrot):
    abilities = Abilities(prompts=Parrot.abilities.prompts, remote=True)


class Ear(WordEngine):
    """Stands where a listener would. A recording's level is a code for what it does."""

    LEVELS = {
        "nothing": 0,
        "hello": 0x1010,
        "never": 0x2020,
        "failure": 0x3030,
        "french": 0x4040,
        "muffled": 0x5050,
        "lecture": 0x6060,
    }
    LANGUAGES = {"bonjour": "fr", "salut": "fr", "bof": "fr", "嗯": "zh"}
    abilities = Abilities(hearing_options=frozenset({"likely_language"}))
    outputs = {
        "segments": per_request(),
        "warnings": per_request(),
        "language": per_request(),
        "seconds": per_request(),
        "messages": per_request("sometimes"),
    }

    def add(self, id, payload):
        # The resampler may be off by one in the low byte.
        level = payload["file"][1001] * 0x101
        self.words[id] += {
            "nothing": [""],
            "hello": ["salut" if payload.get("likely_language") == "fr" else "hello"],
            "french": ["bonjour"],
            "muffled": [{"fr": "bof", "en": "huh"}.get(payload.get("language"), "嗯")],
            "lecture": ["lecture"],
            "never": ["sleep@listener"] * 1000,
            "failure": ["raise@listener"],
        }[next(name for name, known in self.LEVELS.items() if known == level)]

    def fields(self, words):
        segments = []
        for word in words:
            speech_seconds = 2.5 if word in ("bonjour", "lecture") else 1.0
            logprob = -1.2 if word == "嗯" else -0.3
            segment = {"text": word, "start": 0, "end": speech_seconds, "avg_logprob": logprob}
            segments.append([segment] if word else [])
        return {
            "segments": segments,
            "warnings": [["a guess"] if word else [] for word in words],
            "language": [self.LANGUAGES.get(word, "en") for word in words],
            "seconds": [3.0] * len(words),
        }

"""A Realtime client that holds every event it gets against the types of OpenAI's SDK."""

import base64
import contextlib
import json

import pydantic
from openai.types.realtime import RealtimeServerEvent
from websockets.sync.client import connect

from tests.server.live import eventually

EVENT = pydantic.TypeAdapter(RealtimeServerEvent)
OUR_OWN = {"words", "warnings"}
# The SDK gives the server's session the type of the client's, which lacks these.
SESSION_ONLY = {"id", "object", "allow_voice_tags", "pronunciations"}


def check(event):
    def unknown(value):
        if isinstance(value, pydantic.BaseModel):
            yield from value.model_extra or ()
            value = list(value.__dict__.values())
        if isinstance(value, list):
            for part in value:
                yield from unknown(part)

    extra = set(unknown(EVENT.validate_python(event, strict=True)))
    assert extra <= OUR_OWN | (SESSION_ONLY if "session" in event else set()), event
    return event


class Client:
    def __init__(self, socket):
        self.socket = socket
        self.session = self.receive("session.created")["session"]

    def send(self, type, **fields):
        self.socket.send(json.dumps({"type": type, **fields}))

    def receive(self, type=None):
        event = check(json.loads(self.socket.recv(120)))
        assert type in (None, event["type"]), event
        return event

    def until(self, type):
        events = [self.receive()]
        while events[-1]["type"] != type:
            assert events[-1]["type"] != "error", events[-1]
            events.append(self.receive())
        return events

    def update(self, **session):
        self.send("session.update", session={"type": "realtime", **session})
        return self.receive("session.updated")["session"]

    def add(self, item, **fields):
        self.send("conversation.item.create", item=message(item), **fields)
        return self.until("conversation.item.done")[-1]["item"]["id"]

    def ask(self, text, **response):
        self.add(text)
        return self.respond(**response)

    def respond(self, **response):
        self.send("response.create", response=response)
        return self.until("response.done")

    def retrieve(self, id):
        self.send("conversation.item.retrieve", item_id=id)
        return self.until("conversation.item.retrieved")[-1]["item"]

    def append(self, data, piece=4800):
        for at in range(0, len(data), piece):
            audio = base64.b64encode(data[at : at + piece]).decode()
            self.send("input_audio_buffer.append", audio=audio)

    def sync(self):
        """The events up to now: the server answers in order."""
        self.send("session.update", session={})
        return self.until("session.updated")[:-1]

    def inspect(self, **response):
        """What the parrot was given. Its last message has to be just this word."""
        self.add(message("so far", "system"))
        events = self.ask("inspect", output_modalities=["text"], **response)
        seen = json.loads(joined(events, "response.output_text.delta"))
        return {**seen, "messages": seen["messages"][:-2]}


@contextlib.contextmanager
def session(server, model="gpt-realtime", **options):
    url = f"ws://127.0.0.1:{server.port}/v1/realtime?model={model}"
    with connect(url, proxy=None, max_size=None, close_timeout=1, **options) as socket:
        yield (client := Client(socket))
    # So that the next test finds its place free and its requests gone.
    eventually(lambda: f"{client.session['id']} WebSocket" in server.log)


def message(text, role="user"):
    if not isinstance(text, str):
        return text
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


def of(events, type):
    return [event for event in events if event["type"] == type]


def joined(events, type="response.output_audio_transcript.delta"):
    return "".join(event["delta"] for event in of(events, type))


def audio(events):
    return b"".join(base64.b64decode(e["delta"]) for e in of(events, "response.output_audio.delta"))

import socket
import threading

import pytest

from omni_serve.runtime.messages import InputChunk, OpenRequest, encode_frame
from omni_serve.runtime.stage import process as stage
from omni_serve.types.request import Request


@pytest.fixture
def ends():
    front, theirs = socket.socketpair()
    with front:
        yield front, stage.Channel(theirs.detach())


def opened(key, live):
    return OpenRequest(key, Request(id=f"r{key}", live=live), frozenset(), key, True)


def test_a_backlog_is_read_to_its_end_before_the_next_step(ends, monkeypatch):
    front, channel = ends
    monkeypatch.setattr(stage, "PARTIAL_FRAME_SECONDS", 30)
    data = encode_frame([InputChunk(1, 0, {"x": bytes(10_000)}, None)]) + encode_frame(
        [opened(2, live=True)]
    )
    front.sendall(data[:1000])
    threading.Timer(0.1, front.sendall, [data[1000:]]).start()
    assert [type(message) for message in channel.receive(0)] == [InputChunk, OpenRequest]


def test_a_step_learns_of_a_stream_and_no_message_is_lost(ends):
    front, channel = ends
    front.sendall(encode_frame([opened(1, live=False)]))
    assert not channel.has_new_live_request()
    front.sendall(encode_frame([opened(2, live=True)]))
    assert channel.has_new_live_request()
    assert [message.key for message in channel.receive(None)] == [1, 2]
    assert not channel.has_new_live_request()

import socket
import threading

import pytest

from omni_serve.runtime import messages as m
from omni_serve.runtime.stage import process as stage
from omni_serve.types.request import Request


@pytest.fixture
def ends():
    front, theirs = socket.socketpair()
    with front:
        yield front, stage.Channel(theirs.detach())


def opened(key, live):
    return m.Open(key, Request(id=f"r{key}", live=live), frozenset(), key, True)


def test_a_backlog_is_read_to_its_end_before_the_next_step(ends, monkeypatch):
    front, channel = ends
    monkeypatch.setattr(stage, "BACKLOG_SECONDS", 30)
    data = m.frame([m.Feed(1, 0, {"x": bytes(10_000)}, None)]) + m.frame([opened(2, live=True)])
    front.sendall(data[:1000])
    threading.Timer(0.1, front.sendall, [data[1000:]]).start()
    assert [type(message) for message in channel.receive(0)] == [m.Feed, m.Open]


def test_a_step_learns_of_a_listener_and_no_message_is_lost(ends):
    front, channel = ends
    front.sendall(m.frame([opened(1, live=False)]))
    assert not channel.has_newcomer()
    front.sendall(m.frame([opened(2, live=True)]))
    assert channel.has_newcomer()
    assert [message.key for message in channel.receive(None)] == [1, 2]
    assert not channel.has_newcomer()

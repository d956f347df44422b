import asyncio
import base64
import json

import httpx
import pytest

from omni_serve.bench.clients import run_clients
from omni_serve.bench.summary import summarise
from omni_serve.bench.workload import RequestTemplate
from omni_serve.cli import bench, main

SECOND = b"\x00\x10" * 24_000
DELTA = {"choices": [{"delta": {"audio": {"data": base64.b64encode(SECOND).decode()}}}]}


def events(*items):
    text = "".join(f"data: {json.dumps(i) if isinstance(i, dict) else i}\r\n\r\n" for i in items)

    async def pieces():
        for at in range(0, len(text), 999):
            yield text[at : at + 999].encode()

    return httpx.Response(200, headers={"content-type": "text/event-stream"}, content=pieces())


def client_of(replies):
    transport = httpx.MockTransport(lambda request: replies.pop(0))
    return httpx.AsyncClient(base_url="http://mock.invalid", transport=transport)


def hear(route, *replies):
    count = len(replies)
    run = run_clients(
        client_of(list(replies)), RequestTemplate(route), [0] * count, ["Hi."] * count, seed=0
    )
    return summarise(asyncio.run(run))


def test_refusals_and_failures_are_counted_apart():
    replies = [httpx.Response(200, content=SECOND), httpx.Response(429), httpx.Response(500)]
    run = hear("speech", *replies)
    assert (run["served"], run["refused"], run["audio_seconds"]) == (1, 1, 1)
    assert run["errors"] == {"HTTP 500: b''": 1}


def test_chat_audio_is_joined_across_events_however_they_are_cut():
    run = hear("chat", events(DELTA, {"choices": []}, DELTA, "[DONE]"))
    assert (run["audio_seconds"], run["errors"]) == (2, {})


def test_tokens_come_from_the_servers_own_count():
    run = hear("text", events({"choices": [], "usage": {"completion_tokens": 9}}, "[DONE]"))
    assert run["tokens_per_second"] * run["wall_seconds"] == pytest.approx(9)


@pytest.mark.parametrize(
    ("route", "reply", "says"),
    [
        ("speech", httpx.Response(200, content=b"RIFF" + SECOND), "not raw pcm"),
        ("speech", httpx.Response(200, content=bytes(48_000)), "nothing audible"),
        ("chat", events(DELTA), "without [DONE]"),
        ("chat", events(DELTA, {"error": "a stage died"}, "[DONE]"), "a stage died"),
        ("chat", events("<html>"), "not a chat event"),
    ],
)
def test_a_broken_reply_is_never_a_measurement(route, reply, says):
    run = hear(route, reply)
    assert run["first_audio_p50"] is None and says in next(iter(run["errors"]))


def test_the_command_saves_each_run_after_an_uncounted_warm_up(monkeypatch, tmp_path):
    replies = [httpx.Response(200, content=SECOND) for _ in range(3)] + [httpx.Response(429)]
    monkeypatch.setattr(bench, "connect", lambda *options: client_of(replies))
    flags = ["--url", "http://mock.invalid", "--listeners", "3", "--within", "0", "--runs", "1"]
    assert main(["bench", *flags, "--json", str(tmp_path / "out.json")]) == 0
    (run,) = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert (run["crowd"], run["served"], run["refused"]) == (3, 2, 1)


def test_own_texts_go_on_from_run_to_run_and_each_run_prints_a_row(monkeypatch, tmp_path, capsys):
    sent = []

    def reply(request):
        sent.append(json.loads(request.content)["input"])
        return httpx.Response(200, content=SECOND)

    client = httpx.AsyncClient(base_url="http://mock.invalid", transport=httpx.MockTransport(reply))
    monkeypatch.setattr(bench, "connect", lambda *options: client)
    (tmp_path / "texts.txt").write_text("One.\nTwo.\nThree.\n")
    flags = ["--url", "http://mock.invalid", "--listeners", "2", "--within", "0", "--runs", "2"]
    assert main(["bench", *flags, "--txt-prompts", str(tmp_path / "texts.txt")]) == 0
    assert sent[1:] == ["One.", "Two.", "Three.", "One."]
    header, *rows = capsys.readouterr().out.splitlines()
    assert header.split()[:4] == ["load", "listeners", "429", "failed"]
    assert [row.split()[:5] for row in rows] == [["crowd", "2", "2", "0", "0"]] * 2

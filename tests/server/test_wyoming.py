"""The library's client, in Home Assistant's order of events."""

import asyncio
import contextlib
import functools
import re
import socket
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient
from wyoming.info import Describe, Info
from wyoming.ping import Ping
from wyoming.tts import (
    Synthesize,
    SynthesizeChunk,
    SynthesizeStart,
    SynthesizeStop,
    SynthesizeVoice,
)

from omni_serve.audio.resample import Resampler
from omni_serve.cli import main
from omni_serve.client.api import AsyncOmni
from omni_serve.engines import Abilities
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.server.service import ServerOptions, Service
from omni_serve.server.wyoming import discovery, tts
from omni_serve.server.wyoming.info import describe
from omni_serve.server.wyoming.server import WyomingServer
from tests.server.engines import Mimic
from tests.server.live import TINY, eventually, serving

WORD_BYTES = 9600
ONLY_WYOMING_ON_LOOPBACK = ["--host", "0.0.0.0", "--wyoming-host", "127.0.0.1"]


def synchronous(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@contextlib.contextmanager
def wyoming(*flags, **options):
    with serving("--wyoming-port", "0", *flags, **options) as server:
        server.wyoming = int(re.search(r"Wyoming on \S+:(\d+)", server.log)[1])
        yield server


@pytest.fixture(scope="module")
def tiny():
    with wyoming() as server:
        yield server


def connect(server):
    return AsyncTcpClient("127.0.0.1", server.wyoming, read_timeout=60)


async def send(client, *messages):
    for message in messages:
        await client.write_event(message.event())


async def until(client, last):
    """With None, until the server hangs up."""
    events = []
    while event := await client.read_event():
        events.append(event)
        if event.type == last:
            return events
    assert last is None, events
    return events


async def ask(server, last, *messages):
    async with connect(server) as client:
        await send(client, *messages)
        return await until(client, last)


def audio(events):
    return b"".join(event.payload for event in events if event.type == "audio-chunk")


@synchronous
async def test_every_voice_is_described_with_a_language(tiny, http):
    info = Info.from_event((await ask(tiny, "info", Describe()))[0])
    (program,) = info.tts
    listed = [voice["id"] for voice in http.get("/v1/audio/voices").json()["voices"]]
    assert [voice.name for voice in program.voices] == listed and not info.asr
    assert program.supports_synthesize_streaming and program.installed
    assert all(voice.installed and voice.languages == ["en"] for voice in program.voices)


@synchronous
async def test_streamed_speech_starts_early_and_equals_plain_speech(tiny, http):
    text, voice = "one two three", SynthesizeVoice("onyx")
    body = {"input": text, "voice": "onyx", "response_format": "pcm"}
    plain = await ask(tiny, "audio-stop", Synthesize(text, voice))
    assert AudioStart.from_event(plain[0]) == AudioStart(24_000, 2, 1)
    assert audio(plain) == http.post("/v1/audio/speech", json=body).content
    async with connect(tiny) as client:
        await send(client, SynthesizeStart(voice), SynthesizeChunk("one t"))
        events = await until(client, "audio-chunk")
        await send(client, SynthesizeChunk("wo three"), Synthesize(text, voice), SynthesizeStop())
        events += await until(client, "synthesize-stopped")
        assert audio(events) == audio(plain) and events[-2].type == "audio-stop"
        await send(client, SynthesizeStart(), SynthesizeChunk(" "), SynthesizeStop())
        assert len(await until(client, "synthesize-stopped")) == 3


@synchronous
async def test_a_ping_is_answered_within_a_stream(tiny):
    async with connect(tiny) as client:
        for message in (SynthesizeStart(), SynthesizeChunk("one t")):
            await send(client, message, Ping("there?"))
            assert (await until(client, "pong"))[-1].data["text"] == "there?"
        await send(client, SynthesizeChunk("wo"), SynthesizeStop())
        await until(client, "synthesize-stopped")


@pytest.mark.parametrize("streamed", [False, True])
@synchronous
async def test_a_ping_is_answered_while_audio_is_sent_and_the_next_request_waits(tiny, streamed):
    text = "one " + "sleep@vocoder " * 5
    request = [Synthesize(text)]
    if streamed:
        request = [SynthesizeStart(), SynthesizeChunk(text), SynthesizeStop()]
    events = await ask(tiny, "info", *request, Ping(), Ping(), Describe())
    types = [event.type for event in events]
    assert types[: types.index("audio-stop")].count("pong") == 2
    assert len(audio(events)) == 6 * WORD_BYTES


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (Synthesize("a", SynthesizeVoice("../voice.onnx")), "unknown voice"),
        (Synthesize("a", SynthesizeVoice(language="fi")), "no voice speaks"),
        (Synthesize("# Hi", text_format="markdown"), "text_format"),
        (Synthesize("a" * 200_001), "max_text_chars"),
        (Synthesize(7), "text"),
        (Synthesize("raise@vocoder"), "told to raise"),
        (Transcribe(), "no listener"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@synchronous
async def test_an_error_names_its_cause_and_ends_the_connection(tiny, message, cause):
    (error,) = await ask(tiny, None, message)
    assert error.type == "error" and cause in error.data["text"]


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (b"GET / HTTP/1.1\r\n", b"not valid JSON"),
        (b"[]\n", b"header"),
        (b"x" * 2_000_000, b"header has more than"),
        (b'{"type": "a", "data_length": 99999999}\n', b"data_length"),
        (b'{"type": "a", "payload_length": -1}\n', b"payload_length"),
        (b'{"type": "a", "data_length": 1}\n7', b"data"),
    ],
    ids=range(6),
)
def test_a_bad_frame_is_refused_unread(tiny, frame, cause):
    with socket.create_connection(("127.0.0.1", tiny.wyoming), 60) as connection:
        connection.sendall(frame)
        assert cause in connection.makefile("rb").read()


@synchronous
async def test_hanging_up_cancels(tiny):
    for first in ([Synthesize("word " * 30_000)], [SynthesizeStart(), SynthesizeChunk("one ")]):
        await ask(tiny, "audio-chunk", *first)
        tiny.wait_for_requests(0)


@synchronous
async def test_connections_and_idle_time_are_bounded_and_shutdown_drains():
    with wyoming(
        "--set", "limits.max_requests=2", "--set", "limits.slow_client_seconds=3"
    ) as server:
        async with connect(server) as idle, connect(server) as paused:
            await send(paused, SynthesizeStart(), SynthesizeChunk("one "))
            assert "max_requests" in (await ask(server, None))[0].data["text"]
            for client in (idle, paused):
                assert "slow_client_seconds" in (await until(client, None))[-1].data["text"]
        await asyncio.sleep(1.1)
        async with connect(server) as idle, connect(server) as busy:
            await send(busy, SynthesizeStart(), SynthesizeChunk("one "))
            await until(busy, "audio-chunk")
            server.process.terminate()
            assert await until(idle, None) == []
            await send(busy, SynthesizeChunk("two"), SynthesizeStop())
            events = await until(busy, None)
        assert len(audio(events)) == WORD_BYTES and events[-1].type == "synthesize-stopped"
        assert eventually(lambda: server.process.poll() is not None)
        assert server.process.returncode == 0 and "Traceback" not in server.log


@pytest.mark.models
@synchronous
async def test_what_piper_says_whisper_hears():
    config = str(Path(__file__).with_name("wyoming.yaml"))
    with wyoming(config=config) as server:
        info = Info.from_event((await ask(server, "info", Describe()))[0])
        languages = {voice.name: voice.languages for voice in info.tts[0].voices}
        assert languages["alloy"] == ["en", "en_US"] and languages["german"] == ["de", "de_DE"]
        assert {"en", "de", "zh"} <= set(info.asr[0].models[0].languages)
        order = Synthesize("Turn on the kitchen light.", SynthesizeVoice("alloy", speaker="0"))
        said = audio(await ask(server, "audio-stop", order))
        (error,) = await ask(server, None, Synthesize("Hi", SynthesizeVoice("alloy", speaker="7")))
        assert "has no speaker '7'" in error.data["text"]
        ssml = Synthesize('<speak>Go<break time="2s"/>on.</speak>', text_format="ssml")
        assert bytes(90_000) in audio(await ask(server, "audio-stop", ssml))
        samples = Resampler(24_000, 16_000).feed(np.frombuffer(said, "<i2") / np.float32(1), True)
        pcm, form = np.clip(samples, -32768, 32767).astype("<i2").tobytes(), (16_000, 2, 1)
        chunks = [AudioChunk(*form, pcm[at : at + 320]) for at in range(0, len(pcm), 320)]
        begin = Transcribe(language="en"), AudioStart(*form)
        pong, heard = await ask(server, "transcript", *begin, Ping(), *chunks, AudioStop())
        assert pong.type == "pong"
        assert "kitchen light" in Transcript.from_event(heard).text.lower()
        (heard,) = await ask(server, "transcript", *begin, AudioStop())
        assert Transcript.from_event(heard).text == ""
        (error,) = await ask(server, None, *begin, *[AudioChunk(*form, bytes(32_000))] * 11)
        assert "max_media_seconds" in error.data["text"]


@synchronous
async def test_discovery_announces_the_port_while_it_is_served(monkeypatch):
    seen = []

    class StandIn(contextlib.AbstractAsyncContextManager):
        def __init__(self, interfaces):
            assert interfaces == ["192.0.2.7"]

        async def async_register_service(self, info, allow_name_change):
            seen.append((info.type, info.parsed_addresses(), info.port))

        async def __aexit__(self, *exception):
            seen.append("withdrawn")

    monkeypatch.setattr(discovery, "AsyncZeroconf", StandIn)
    stop = asyncio.Event()
    addresses = discovery.reachable_addresses("192.0.2.7")
    announcing = asyncio.create_task(discovery.announce(addresses, 10200, stop))
    await asyncio.sleep(0)
    assert seen == [("_wyoming._tcp.local.", ["192.0.2.7"], 10200)]
    stop.set()
    await announcing
    assert seen[-1] == "withdrawn"
    with pytest.raises(ConfigError, match="--wyoming-host or --host"):
        discovery.reachable_addresses("127.0.0.1")


@synchronous
async def test_a_failed_announcement_is_logged_and_the_server_goes_on(monkeypatch, caplog):
    monkeypatch.setattr(discovery, "AsyncZeroconf", Mock(side_effect=OSError("No such device")))
    monkeypatch.setattr("omni_serve.server.wyoming.server.reachable_addresses", lambda host: [host])
    service = Service(AsyncOmni(TINY), ServerOptions())
    with socket.create_server(("127.0.0.1", 0)) as sock:
        running = await WyomingServer(sock, discovery=True).start(service)
        server = SimpleNamespace(wyoming=sock.getsockname()[1])
        assert await ask(server, "pong", Ping())
        assert "No such device" in caplog.text and not running.done()
        service.draining.set()
        await running


def unstarted(config, **overrides):
    return Service(AsyncOmni(config, overrides=overrides), ServerOptions())


def chosen_voice(service, **fields):
    """The engine's name for the voice that a `synthesize` event with these fields gets."""
    voice = tts._choose_voice(tts._SynthesizeVoice(**fields), service)
    return service.omni.voice_registry.locate(voice)[1]


@pytest.mark.parametrize(
    ("config", "british", "default"),
    [
        ("default", "en_GB-cori-high", "en_US-ljspeech-medium"),
        ("kokoro", "bm_george", "af_heart"),
    ],
)
def test_a_voice_is_listed_and_chosen_by_its_region_too(config, british, default):
    service = unstarted(config, **{"voices.ballad": british})
    languages = {voice.name: voice.languages for voice in describe(service).tts[0].voices}
    assert languages["alloy"] == ["en", "en_US"]
    assert languages["ballad"] == languages[british] == ["en", "en_GB"]
    for tag in ("en_GB", "en-GB", "en-gb"):
        assert chosen_voice(service, language=tag) == british
    for tag in ("en", "en_US", "en_AU"):
        assert chosen_voice(service, language=tag) == default


def test_a_speaker_is_chosen_within_a_voice_on_offer():
    service = unstarted("full", **{"voices.crowd": "en_GB-vctk-medium#p225"})
    assert chosen_voice(service, name="crowd", speaker="p239") == "en_GB-vctk-medium#p239"
    assert chosen_voice(service, speaker="0") == "en_US-ljspeech-medium#0"
    for name, speaker, cause in [
        ("crowd", "/../other.onnx", "no speaker's name"),
        ("de_DE-mls-medium", "0", "unknown voice"),
        ("natural", "0", "no speakers to choose from"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            chosen_voice(service, name=name, speaker=speaker)


def test_a_model_that_has_no_voice_yet_offers_none():
    service = unstarted(Path(TINY).with_name("cloning.yaml"))
    loaded = service.omni.voice_registry.loaded = {"listener": Abilities(), "vocoder": Abilities()}
    assert [voice.name for voice in describe(service).tts[0].voices] == ["default"]
    assert chosen_voice(service, name="default") is chosen_voice(service, language="en") is None
    loaded["vocoder"] = Mimic.abilities
    assert describe(service).tts[0].voices == []


@synchronous
async def test_with_a_key_it_listens_only_where_it_is_told_to():
    with wyoming("--api-key", "made-up", *ONLY_WYOMING_ON_LOOPBACK) as server:
        sockets = psutil.Process(server.process.pid).net_connections()
        listening = {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}
        assert listening == {("0.0.0.0", server.port), ("127.0.0.1", server.wyoming)}
        assert len(audio(await ask(server, "audio-stop", Synthesize("one")))) == WORD_BYTES


def test_wrong_flags_are_refused_before_any_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, cause in [
            (["--wyoming-discovery"], "needs --wyoming-port"),
            (["--wyoming-host", "127.0.0.1"], "needs --wyoming-port"),
            (["--wyoming-port", "0", "--host", "0.0.0.0", "--api-key", "k"], "with --wyoming-host"),
            (
                # What counts for discovery is where Wyoming listens, not where HTTP does.
                [*("--wyoming-port", "0", "--wyoming-discovery"), *ONLY_WYOMING_ON_LOOPBACK],
                "an address that other machines can reach",
            ),
            (["--wyoming-port", str(taken.getsockname()[1])], "another with --wyoming-port"),
        ]:
            assert main(["serve", "--config", TINY, "--port", "0", *flags]) != 0
            assert cause in capsys.readouterr().err

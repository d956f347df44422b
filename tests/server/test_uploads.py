import io
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import soundfile

from omni_serve.client.recordings import recording_fields
from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest, Overloaded
from omni_serve.server.uploads import UploadSpace
from tests.server.live import eventually, serving
from tests.speaking import RATE, silence, speak, wav, words

SAID = "There is a small house behind the mountain."


def test_a_general_limit_that_is_set_also_bounds_transcriptions():
    assert Limits().max_transcription_seconds >= 6 * 3600
    limits = Limits(max_media_seconds=60, max_media_bytes=900, max_body_bytes=800)
    assert (limits.max_transcription_seconds, limits.max_transcription_bytes) == (60, 800)
    assert Limits(max_media_bytes=9, max_transcription_bytes=99).max_transcription_bytes == 99


def test_large_uploads_share_their_room_and_small_ones_need_none():
    limits = Limits(max_body_bytes=10, max_transcription_bytes=100)
    space = UploadSpace()
    space.grow("first", 100, limits)
    space.grow("small", 10, limits)
    with pytest.raises(Overloaded):
        space.grow("second", 30, limits)
    space.release("first")
    space.grow("second", 100, limits)


def test_a_stage_that_opens_no_files_gets_the_bytes_within_the_limit_of_media(tmp_path):
    limits = Limits(max_media_bytes=5, max_transcription_bytes=99)
    (tmp_path / "short").write_bytes(b"12345")
    (tmp_path / "long").write_bytes(b"123456")
    with (tmp_path / "short").open("rb") as file:
        assert recording_fields(file, limits, stage_opens_files=False) == {"file": b"12345"}
    with pytest.raises(InvalidRequest, match=r"the limit is 5 \(limits.max_media_bytes\)"):
        recording_fields(tmp_path / "long", limits, stage_opens_files=False)


@pytest.fixture(scope="module")
def server():
    config = str(Path(__file__).with_name("voice.yaml"))
    flags = [
        "--set=limits.max_transcription_bytes=7000000",
        "--set=limits.max_transcription_seconds=300",
    ]
    with serving(*flags, config=config) as server:
        yield server


@pytest.fixture
def post(server):
    url = f"{server.url}/v1/audio/transcriptions"
    return lambda data, **form: httpx.post(url, files={"file": data}, data=form, timeout=120)


def open_file_sizes(server):
    front = psutil.Process(server.process.pid)
    for process in [front, *front.children(recursive=True)]:
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                yield descriptor.stat().st_size


@pytest.mark.models
def test_no_process_keeps_an_upload_open_after_its_request(server, post):
    uploads = {wav(silence(34)): 200, b"x" * 1_234_567: 400}
    for data, status in uploads.items():
        assert post(data).status_code == status
        eventually(lambda data=data: len(data) not in open_file_sizes(server))


@pytest.mark.models
def test_a_recording_may_pass_the_limits_of_bodies_and_media_and_gives_its_room_back(post):
    data = wav(np.concatenate([silence(205), speak(SAID)]))
    for _ in range(6):
        assert post(data[:44] + data[-1:] * 6_900_000, language="klingon").status_code == 400
    assert post(data, response_format="srt").text.startswith("1\n00:03:2")
    assert post(bytes(7_000_001)).status_code == 413


@pytest.mark.models
def test_damage_is_reported_with_its_place(post):
    data = wav(np.concatenate([speak(SAID), silence(2)]))
    reply = post(data[: -2 * RATE])
    assert reply.json()["text"] == SAID
    assert reply.json()["damage"] == [{"start": pytest.approx(3.5, abs=0.6), "end": None}]
    assert "cut short at" in reply.headers["x-omni-warnings"]


@pytest.mark.models
@pytest.mark.parametrize(("rate", "channels"), [(RATE, 1), (17_000, 2)])
def test_a_few_huge_samples_hide_no_word(post, rate, channels):
    samples = np.tile(speak(SAID)[:, None], channels)
    samples[[500, 20_000], 0] = 10_000
    file = io.BytesIO()
    soundfile.write(file, samples, rate, "FLOAT", format="WAV")
    assert words(post(file.getvalue()).json()["text"]) == words(SAID)

import functools
import io
import os

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_serve.audio.decode import decode_in_time
from omni_serve.audio.encode import Encoder
from omni_serve.errors import InvalidRequest
from omni_serve.types.media import Damage, FileBytes, SharedFile

RATE = 16_000
SECONDS = 24
BEEP_AT = 21
KINDS = ["FLAC", "MP3", "OGG", "WAV", "mp3:mp3", "ogg:libopus", "adts:aac", "webm:libopus"]


def sound():
    """Noise of varying level, so that bit rates vary, and one loud beep to find again."""
    times = np.arange(SECONDS * RATE) / RATE
    noise = np.random.default_rng(0).normal(0, 0.04, len(times)) * (1 + 0.5 * np.sin(times))
    beep = 0.7 * np.sin(2 * np.pi * 440 * times) * ((times >= BEEP_AT) & (times < BEEP_AT + 0.5))
    return (noise + beep).astype(np.float32)


def muxed(format, codec, shift=lambda seconds: 0, with_video=False):
    file = io.BytesIO()
    with av.open(file, "w", format) as target:
        track = target.add_stream(codec, RATE, layout="mono")
        if with_video:
            video = target.add_stream("mpeg4", 1, width=16, height=16)
            target.mux([*video.encode(av.VideoFrame(16, 16, "yuv420p")), *video.encode(None)])
        frame = av.AudioFrame.from_ndarray(sound()[None], "flt", "mono")
        frame.sample_rate = RATE
        frame.pts = 0
        for packet in [*track.encode(frame), *track.encode(None)]:
            offset = round(shift(packet.pts * packet.time_base) / packet.time_base)
            packet.pts += offset
            packet.dts += offset
            target.mux(packet)
    return file.getvalue()


@functools.cache
def recording(kind):
    if ":" in kind:
        return muxed(*kind.split(":"))
    file = io.BytesIO()
    soundfile.write(file, sound(), RATE, format=kind)
    return file.getvalue()


def decoded(data, max_seconds=100):
    damage = []
    samples = np.concatenate(list(decode_in_time(data, RATE, max_seconds, "the limit", damage)))
    return samples, damage


def beep_time(samples):
    """It is found by its end, since the first MP3 frame after damage may pop."""
    return np.flatnonzero(np.abs(samples) > 0.5)[-1] / RATE - 0.5


@pytest.mark.parametrize("kind", [*KINDS, "mp4:aac"])
def test_a_whole_file_has_no_damage(kind):
    samples, damage = decoded(recording(kind))
    assert (beep_time(samples), damage) == (pytest.approx(BEEP_AT, abs=0.1), [])


@pytest.mark.parametrize("kind", [*KINDS, "mp4:aac"])
def test_times_hold_after_a_zeroed_third_and_its_place_is_told(kind):
    data = recording(kind)
    third = len(data) // 6 * 2
    samples, (place,) = decoded(data[:third] + bytes(third) + data[2 * third :])
    assert beep_time(samples) == pytest.approx(BEEP_AT, abs=0.25)
    assert 6 < place.start < 9 and 15 < place.end < 20.5


@pytest.mark.parametrize("kind", [*KINDS, "RF64"])
def test_a_file_that_is_cut_short_says_where(kind):
    data = recording(kind)
    samples, (place,) = decoded(data[: len(data) // 2 + 1])
    assert (place.start, place.end) == (pytest.approx(len(samples) / RATE, abs=0.05), None)
    assert "cut short at 1" in str(place)


@pytest.mark.parametrize("kind", ["MP3", "mp3:mp3", "OGG", "ogg:libopus", "WAV"])
def test_joined_files_are_not_damaged(kind):
    cover = b"ID3\x03\0\0\0\x02\0\0" + bytes(2 << 14) if "3" in kind else b""
    samples, damage = decoded(recording(kind) + cover + recording(kind))
    assert (len(samples) / RATE, damage) == (pytest.approx(2 * SECONDS, abs=0.4), [])


@pytest.mark.parametrize("format", ["wav", "flac", "mp3", "opus", "aac"])
def test_a_stream_that_never_knew_its_length_is_not_damaged(format):
    assert decoded(Encoder(format).feed(sound()[:48_000], last=True))[1] == []


def test_an_ogg_file_whose_last_page_is_not_marked_is_not_damaged():
    data = recording("ogg:libopus")
    assert decoded(data[: data.rindex(b"OggS")])[1] == []


def test_padding_after_an_mp3_is_no_damage():
    assert decoded(recording("mp3:mp3") + bytes(20_000))[1] == []


def test_a_noise_gates_pause_is_no_damage_but_a_cut_through_its_words_is():
    fade = np.hanning(RATE)
    word = np.sin(np.arange(RATE) / 5) / 2 * fade * (fade > 0.1)
    samples = np.concatenate([*[word] * 8, np.zeros(3 * RATE), *[word] * 4])
    samples[RATE * 5 // 2 : RATE * 9 // 2] = 0
    file = io.BytesIO()
    soundfile.write(file, samples, RATE, format="WAV")
    assert decoded(file.getvalue())[1] == [Damage(2.5, 4.5)]


def test_a_pause_of_zeros_between_sounds_that_fade_is_no_damage():
    word = sound()[:RATE] * np.hanning(RATE)
    file = io.BytesIO()
    soundfile.write(file, np.concatenate([word, np.zeros(3 * RATE), word]), RATE, format="WAV")
    assert decoded(file.getvalue())[1] == []


@pytest.mark.parametrize(("format", "codec"), [("mp4", "aac"), ("matroska", "flac")])
def test_audio_that_starts_after_the_video_is_late(format, codec):
    samples, damage = decoded(muxed(format, codec, lambda seconds: 7, with_video=True))
    assert (beep_time(samples), damage) == (pytest.approx(BEEP_AT + 7, abs=0.1), [])


def test_a_gap_in_the_timestamps_is_kept_and_counts_towards_the_limit():
    data = muxed("webm", "libopus", lambda seconds: 25 * (seconds > 10))
    samples, damage = decoded(data)
    assert (beep_time(samples), damage) == (pytest.approx(BEEP_AT + 25, abs=0.1), [])
    with pytest.raises(InvalidRequest, match=r"longer than 40 seconds \(the limit\)"):
        decoded(data, max_seconds=40)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from(KINDS), st.floats(0, 1), st.binary(min_size=1, max_size=99), st.integers(1, 99)
)
def test_any_damage_gives_samples_or_the_callers_error(kind, place, junk, repeats):
    data = bytearray(recording(kind)[:30_000])
    start = int(place * len(data))
    data[start : start + len(junk) * repeats] = junk * repeats
    try:
        samples, damage = decoded(bytes(data))
    except InvalidRequest:
        return
    assert np.isfinite(samples).all()
    assert all(place.start <= len(samples) / RATE + 0.1 for place in damage)


def test_a_file_on_disk_decodes_as_its_bytes_do(tmp_path):
    (tmp_path / "a").write_bytes(recording("MP3"))
    on_disk = FileBytes(os.open(tmp_path / "a", os.O_RDONLY))
    np.testing.assert_array_equal(decoded(on_disk)[0], decoded(recording("MP3"))[0])


def test_a_closed_file_never_reads_the_next_one_that_is_opened(tmp_path):
    (tmp_path / "a").write_bytes(b"mine")
    closed = FileBytes(os.open(tmp_path / "a", os.O_RDONLY))
    closed.close()
    with (tmp_path / "a").open(), pytest.raises(OSError, match="Bad file"):
        closed[:4]


def test_a_shared_path_that_has_become_another_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InvalidRequest, match="replaced"):
        SharedFile(os.fsencode(tmp_path / "pipe"), 0, 0).open()

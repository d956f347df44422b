import io
import socket
import struct

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_serve.audio import container
from omni_serve.audio.decode import decode_audio
from omni_serve.audio.encode import wav
from omni_serve.errors import InvalidRequest


def tone(format="WAV", rate=44_100, channels=2, seconds=1.0):
    samples = 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)
    file = io.BytesIO()
    soundfile.write(file, np.tile(samples[:, None], channels), rate, format=format)
    return file.getvalue()


def remuxed(format, codec):
    file = io.BytesIO()
    with av.open(io.BytesIO(tone(rate=48_000))) as source, av.open(file, "w", format) as target:
        track = target.add_stream(codec, 48_000)
        for frame in [*source.decode(audio=0), None]:
            target.mux(track.encode(frame))
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        *(tone(format) for format in ("WAV", "FLAC", "OGG", "MP3", "AIFF")),
        tone(channels=1),
        tone(channels=8),
        remuxed("mp4", "aac"),
        remuxed("webm", "libopus"),
    ],
    ids=["wav", "flac", "ogg", "mp3", "aiff", "mono", "8 channels", "m4a", "webm"],
)
def test_files_become_mono_at_the_models_rate(data):
    samples = decode_audio(data, 16_000, 2)
    assert samples.dtype == np.float32
    assert samples.shape == pytest.approx((16_000,), abs=800)
    assert samples.std() == pytest.approx(0.354, abs=0.02)


@pytest.mark.parametrize(
    ("data", "seconds"),
    [
        (remuxed("mp3", "mp3") + tone("MP3", rate=22_050, channels=1), 2),
        (remuxed("mp3", "mp3") * 2, 2),
        (tone("FLAC")[:-100], 1),
        (remuxed("adts", "aac")[:-50], 1),
        (tone() * 2, 2),
        (tone(seconds=0.1) + tone()[44:], 1.1),
        (tone() + b"ID3" + bytes(100_000), 1),
    ],
    ids=["two rates", "tags inside", "torn flac", "torn aac", "two wavs", "stale", "cover"],
)
def test_joined_and_torn_files_give_what_they_hold(data, seconds):
    assert len(decode_audio(data, 16_000, 3)) / 16_000 == pytest.approx(seconds, abs=0.15)


def test_floats_of_any_size_cannot_overflow_a_spectrum():
    samples = np.tile([1e38, -1e38, np.inf, np.nan], 4000)
    soundfile.write(file := io.BytesIO(), samples, 16_000, "FLOAT", format="WAV")
    assert np.abs(decode_audio(file.getvalue(), 16_000, 2)).max() <= 2**31


def test_channels_of_opposite_sign_do_not_cancel():
    samples, rate = soundfile.read(io.BytesIO(tone(channels=1)))
    soundfile.write(file := io.BytesIO(), np.stack([samples, -samples], 1), rate, format="WAV")
    assert decode_audio(file.getvalue(), 16_000, 2).std() == pytest.approx(0.354, abs=0.02)


def mixed(*channels):
    soundfile.write(file := io.BytesIO(), np.stack(channels, 1), 16_000, "FLOAT", format="WAV")
    return decode_audio(file.getvalue(), 16_000, 20)


@settings(max_examples=25)
@given(st.lists(st.floats(0.5, 1) | st.floats(-1, -0.5), min_size=2, max_size=6))
def test_no_channel_cancels_another_under_noise_and_a_hum_that_they_share(gains):
    draw = np.random.default_rng(0).standard_normal
    voice, hum = 0.05 * draw(8_000), 0.3 * np.sin(np.arange(8_000) * 2 * np.pi * 50 / 16_000)
    heard = mixed(*(gain * voice + hum + 0.02 * draw(8_000) for gain in gains))
    assert abs(heard @ voice / (voice @ voice)) == pytest.approx(np.abs(gains).mean(), abs=0.1)


def test_a_channel_that_turns_over_midway_is_followed_and_two_speakers_are_averaged():
    one, other = np.random.default_rng(0).normal(0, 0.1, (2, 64_000))
    heard = mixed(one, one * np.repeat([1, -1], 32_000))
    assert np.corrcoef(heard, one)[0, 1] > 0.98
    np.testing.assert_allclose(mixed(one, other), (one + other) / 2, atol=1e-6)


@pytest.mark.parametrize("data", [tone("FLAC", seconds=3), tone(rate=1, seconds=4000)], ids=len)
def test_long_audio_is_refused_by_the_limits_name(data):
    with pytest.raises(InvalidRequest, match="max_media_seconds"):
        decode_audio(data, 16_000, 2)


@pytest.mark.parametrize("data", [b"", b"not audio", tone()[:20], tone()[:44]], ids=len)
def test_what_is_not_audio_is_the_callers_error(data):
    with pytest.raises(InvalidRequest):
        decode_audio(data, 16_000, 2)


@settings(max_examples=60)
@given(st.integers(0, 60), st.integers(0, 255), st.sampled_from(["WAV", "FLAC"]))
def test_a_damaged_header_gives_samples_or_the_callers_error(at, byte, format):
    data = bytearray(tone(format, seconds=0.05))
    data[at] = byte
    try:
        samples = decode_audio(bytes(data), 16_000, 2)
    except InvalidRequest as error:
        assert error.param == "messages"
    else:
        assert np.isfinite(samples).all()


def test_an_unknown_codec_is_the_callers_error():
    data = bytearray(tone())
    data[20:22] = b"ww"
    with pytest.raises(InvalidRequest, match="unknown codec"):
        decode_audio(bytes(data), 16_000, 2)


def test_playlists_open_no_file_and_no_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp3").write_bytes(tone("MP3"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for target in ["a.mp3", f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp3"]:
            for playlist in [
                f"ffconcat version 1.0\nfile {target}\n",
                f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n",
            ]:
                with pytest.raises(InvalidRequest):
                    decode_audio(playlist.encode(), 16_000, 2)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_rate_whose_filter_would_be_huge_is_refused():
    assert len(decode_audio(wav(bytes(76_800), 384_000), 16_000, 60)) == 1600
    with pytest.raises(InvalidRequest, match="the limit is 384000"):
        decode_audio(wav(bytes(76_800), 100_000_007), 16_000, 60)


def test_endless_changes_of_rate_are_refused():
    pair = b"".join(tone("MP3", rate, 1, 0.2) for rate in (8_000, 48_000))
    with pytest.raises(InvalidRequest, match="more than 32 times"):
        decode_audio(pair * 40, 16_000, 60)


def test_a_million_tags_are_refused(monkeypatch):
    monkeypatch.setattr(container, "OPENING_SECONDS", 0.02)
    tags = b"INFO" + b"".join(struct.pack("<II2s", 0x41414141 + n, 2, b"a") for n in range(10**6))
    plain = wav(bytes(3200), 16_000)
    body = plain[8:36] + b"LIST" + struct.pack("<I", len(tags)) + tags + plain[36:]
    with pytest.raises(InvalidRequest, match="without tags"):
        decode_audio(b"RIFF" + struct.pack("<I", len(body)) + body, 16_000, 60)


@pytest.mark.parametrize(("format", "codec"), [("flac", "flac"), ("ogg", "libopus")])
def test_comments_are_counted_before_they_are_read(format, codec):
    def tagged(count):
        with av.open(file := io.BytesIO(), "w", format) as target:
            target.metadata.update({f"k{n}": "a" for n in range(count)})
            track = target.add_stream(codec, 48_000, layout="mono")
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 4800), "<i2"), "s16", "mono")
            frame.sample_rate = 48_000
            target.mux([*track.encode(frame), *track.encode(None)])
        return file.getvalue()

    assert len(decode_audio(tagged(990), 16_000, 60)) == pytest.approx(1600, abs=200)
    with pytest.raises(InvalidRequest, match="more than 1000 tags"):
        decode_audio(tagged(1001), 16_000, 60)


@pytest.mark.parametrize(
    ("format", "codec"),
    [("wav", "pcm_s16le"), ("flac", "flac"), ("ogg", "libopus"), ("mp4", "aac"), ("mp3", "mp3")],
)
def test_tags_that_are_not_utf8_do_not_matter(format, codec):
    with av.open(file := io.BytesIO(), "w", format) as target:
        target.metadata["title"] = "Caf????"
        track = target.add_stream(codec, 48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 48_000), "<i2"), "s16", "mono")
        frame.sample_rate = 48_000
        target.mux([*track.encode(frame), *track.encode(None)])
    assert b"Caf????" in file.getvalue()
    # Ogg's checksum is a plain CRC, so adding its polynomial to a page leaves the page valid.
    polynomial = bytes.fromhex("0104c11db7")
    damaged = bytes(a ^ b for a, b in zip(b"f????", polynomial, strict=True))
    with pytest.raises(UnicodeDecodeError):
        damaged.decode()
    data = file.getvalue().replace(b"Caf????", b"Ca" + damaged)
    assert len(decode_audio(data, 16_000, 2)) == pytest.approx(16_000, abs=800)

"""Decodes the audio files that clients send, with a limit on every kind of work."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import av
import numpy as np

from omni_serve.audio.container import audio_track, open_container
from omni_serve.audio.mixing import Mixer
from omni_serve.audio.timeline import Silence, Timeline
from omni_serve.audio.zeroed import ZeroedStretches
from omni_serve.errors import InvalidRequest
from omni_serve.types.media import Damage, MediaBytes

MAX_RATE = 384_000
"""The resampler's filter grows with the rate: a header that says 100 MHz would cost a gigabyte."""
MAX_CHANGES = 32
"""How often a file may change its rate, channels or sample format. Each change needs a filter."""
MAX_FRAME_SECONDS = 120
"""A frame is resampled whole, and at a rate of a few hertz it would become gigabytes."""
MEDIA_LIMIT = "limits.max_media_seconds"

_PIECE_SECONDS = 5
_PIECE_FRAMES = 128
"""A frame may hold only a few samples, so seconds alone do not bound the work for one piece."""
_MAX_BAD_PACKETS = 8
"""This many bad packets are skipped, and 1% more. Joined and truncated files have a few."""


def decode_audio(data: bytes, sample_rate: int, max_seconds: float) -> np.ndarray:
    """Returns the first audio track of a file, as mono float32 at `sample_rate`."""
    return np.concatenate(list(decode_pieces(data, sample_rate, max_seconds)))


def decode_pieces(data: bytes, sample_rate: int, max_seconds: float) -> Iterator[np.ndarray]:
    """Yields the first audio track of a file, as mono float32, a few seconds at a time.

    The audio is joined across any gaps in its timestamps, and much damage is refused.
    """
    return _to_pieces(_decode_packets(data), sample_rate, max_seconds, MEDIA_LIMIT)


def decode_in_time(
    data: MediaBytes, sample_rate: int, max_seconds: float, limit_name: str, damage: list[Damage]
) -> Iterator[np.ndarray]:
    """Like `decode_pieces`, but each sample lies at the time at which a player has it.

    Silence fills a late start, a gap or a damaged stretch, and a piece may be empty. At the end,
    the damaged places are added to `damage`.
    """
    timeline = Timeline(data, max_seconds)
    zeroed = ZeroedStretches(sample_rate)
    for piece in _to_pieces(timeline, sample_rate, max_seconds, limit_name):
        if timeline.is_plain_samples:
            zeroed.feed(piece)
        yield piece
    for start, end in zeroed.damaged():
        timeline.add_damage(start, end)
    damage += sorted(timeline.damage, key=lambda place: place.start)


def _to_pieces(
    frames: Iterable[av.AudioFrame | Silence], sample_rate: int, max_seconds: float, limit_name: str
) -> Iterator[np.ndarray]:
    mixer = Mixer(sample_rate)
    piece_samples = _PIECE_SECONDS * sample_rate
    pending: list[np.ndarray] = []
    num_pending = 0
    has_samples = False
    try:
        for frame in _resample(_checked(frames, max_seconds, limit_name), sample_rate):
            if isinstance(frame, av.AudioFrame):
                pending.append(frame.to_ndarray().reshape(frame.samples, -1))
                num_pending += frame.samples
                has_samples = True
                if num_pending < piece_samples and len(pending) < _PIECE_FRAMES:
                    continue
            yield _to_mono(pending, mixer)
            pending = []
            num_pending = 0
            if isinstance(frame, Silence):
                for num_left in range(round(frame.seconds * sample_rate), 0, -piece_samples):
                    yield np.zeros(min(num_left, piece_samples), np.float32)
    except InvalidRequest:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidRequest(
            f"cannot decode the audio ({cause}); send wav, mp3, flac, ogg, aac, m4a or webm",
            "messages",
        ) from error
    if not has_samples:
        raise InvalidRequest("the audio has no samples", "messages")
    if pending:
        yield _to_mono(pending, mixer)


def _checked(
    frames: Iterable[av.AudioFrame | Silence], max_seconds: float, limit_name: str
) -> Iterator[av.AudioFrame | Silence]:
    # The length is counted while decoding, since a header can lie and hours of silence compress to
    # nothing.
    seconds = 0.0
    for frame in frames:
        if isinstance(frame, Silence):
            seconds += frame.seconds
        elif frame.sample_rate > MAX_RATE:
            message = f"the audio has {frame.sample_rate} samples a second"
            raise InvalidRequest(f"{message}; the limit is {MAX_RATE}", "messages")
        else:
            frame_seconds = frame.samples / (frame.sample_rate or 1)
            if frame_seconds > MAX_FRAME_SECONDS and seconds + frame_seconds <= max_seconds:
                message = f"the audio has only {frame.sample_rate} samples a second"
                raise InvalidRequest(message, "messages")
            seconds += frame_seconds
        if seconds > max_seconds + 1e-6:
            limit = f"{max_seconds:g} seconds ({limit_name})"
            raise InvalidRequest(f"the audio is longer than {limit}", "messages")
        yield frame


def _decode_packets(data: bytes) -> Iterator[av.AudioFrame]:
    with open_container(data) as container:
        num_bad_packets = 0
        for num_packets, packet in enumerate(container.demux(audio_track(container))):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                num_bad_packets += 1
                if num_bad_packets > _MAX_BAD_PACKETS + num_packets // 100:
                    raise


def _resample(
    frames: Iterator[av.AudioFrame | Silence], sample_rate: int
) -> Iterator[av.AudioFrame | Silence]:
    """Resamples frames whose rate and channels may change midway, as in concatenated files."""
    resampler = None
    current_kind = None
    num_changes = 0
    for frame in frames:
        if isinstance(frame, Silence):
            yield frame
            continue
        kind = (frame.sample_rate, frame.layout.name, frame.format.name)
        if resampler and kind != current_kind:
            num_changes += 1
            if num_changes > MAX_CHANGES:
                message = f"the audio changes its rate or channels more than {MAX_CHANGES} times"
                raise InvalidRequest(message, "messages")
            yield from resampler.resample(None)
            resampler = None
        # The format is packed, not planar, because PyAV mishandles frames of eight planes or more.
        resampler = resampler or av.AudioResampler(format="flt", rate=sample_rate)
        current_kind = kind
        yield from resampler.resample(frame)
    if resampler:
        yield from resampler.resample(None)


def _to_mono(frames: list[np.ndarray], mixer: Mixer) -> np.ndarray:
    mixed = [np.zeros(0, np.float32)]
    for _, run in groupby(frames, lambda frame: frame.shape[1]):
        channels = np.nan_to_num(np.concatenate(list(run)), posinf=1, neginf=-1)
        # Some files scale their floats like 32-bit integers. Larger values can only overflow.
        mixed.append(mixer.mix(channels.clip(-(2**31), 2**31)))
    return np.concatenate(mixed)

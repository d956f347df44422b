"""Places a recording's audio at the times at which a player has it, and finds where it is damaged.

Most containers stamp each packet with its time. MP3 and AAC files do not, so there the length of a
damaged stretch is worked out from its bytes.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import av

from omni_serve.audio import framing
from omni_serve.audio.container import (
    MAX_BYTES_PER_PACKET,
    LimitedReader,
    audio_track,
    open_container,
)
from omni_serve.types.media import Damage, MediaBytes

MAX_DAMAGE = 50
"""The most places that are listed. The last one stretches over all that follow it."""
_MIN_GAP_SECONDS = 0.1
"""Timestamps are rounded, and codecs have delays, so a shorter gap means nothing."""
_MIN_MISSING_END_SECONDS = 0.3
_MAX_OVERLAP_SECONDS = 1.0
"""Times that go back by more than this have started again, as they do in files that were joined."""
_JOIN_DAMAGE_SECONDS = 1.0
_MAX_FRAME_BYTES = {"mp3": 4_096, "aac": 8_192}
"""A larger packet of these formats is what FFmpeg passed over in its search for a frame."""
_MAX_FRAMING_BYTES = 1_024
"""More unread bytes than this between two Matroska packets are not just a cluster's header."""
_SIGNATURE_BYTES = 16
_MAX_HELD_FRAMES = 2_048
_PACKETS_PER_REST = 256


class Silence(NamedTuple):
    """Time for which the file has no audio. One of no length only lets the caller rest."""

    seconds: float


_REST = Silence(0.0)


@dataclass
class _DecodedPacket:
    packet: av.Packet
    frames: list[av.AudioFrame]
    follows_loss: bool
    """Whether the file had bytes before it that could not be read."""
    lost_bytes: int
    """How many those were, in a format that has no timestamps."""
    has_stale_time: bool
    """Ogg stamps the end of each page, so the first page after a loss has no start of its own."""


class _PacketReader:
    """Decodes the packets of the first audio track, and goes on past those that are damaged."""

    def __init__(self, data: MediaBytes) -> None:
        self._data = data
        self.file = LimitedReader(data)
        self.container = open_container(self.file)
        self.format = self.container.format.name.partition(",")[0]
        self.audio_start: int | None = None
        self.audio_end = 0
        """The offset after the last packet that was decoded, or after the tags that follow it."""
        self.last_packet: av.Packet | None = None
        self.last_offset: int | None = None
        """The offset of the last packet of any track, which in Ogg is that of its page."""
        self.end_time = 0.0
        """The latest time that any track has reached."""
        self.error: av.FFmpegError | None = None
        """The last failure since a packet was decoded."""
        self._next_offset = 0
        self._has_skipped = False
        self._stale_page: int | None = None

    def __iter__(self) -> Iterator[_DecodedPacket | Silence]:
        track = audio_track(self.container)
        for count, packet in enumerate(self._demux(), start=1):
            if packet is None or count % _PACKETS_PER_REST == 0:
                yield _REST
            if packet is None:
                continue
            self._follow(packet)
            if packet.stream is not track:
                continue
            if self.audio_start is None:
                self.audio_start = packet.pos or 0
            frames = self._decode(packet)
            if frames:
                yield self._decoded(packet, frames)

    def lost_bytes_before(self, offset: int) -> int:
        """The bytes since the last decoded packet that are neither audio nor tags."""
        if offset > self.audio_end:
            self.audio_end = framing.end_of_tags(self._data, self.audio_end, offset)
        return max(0, offset - self.audio_end)

    def _demux(self) -> Iterator["av.Packet | None"]:
        """Yields None for each failure. Ogg's reader gives up after a page's worth of damage."""
        failed_at: list[int] = []
        while failed_at.count(self.file.tell()) < 3:
            try:
                for packet in self.container.demux():
                    self.file.bytes_left = MAX_BYTES_PER_PACKET
                    yield packet
                return
            except av.InvalidDataError as error:
                self.error = error
                self.file.bytes_left = MAX_BYTES_PER_PACKET
                failed_at = [*failed_at[-3:], self.file.tell()]
                yield None

    def _follow(self, packet: av.Packet) -> None:
        """Notes whether FFmpeg passed over any bytes to reach this packet."""
        if self.format == "ogg":
            if packet.pos is None or packet.pos == self.last_offset:
                return
            if self.last_offset is not None and packet.pos > self._next_offset:
                self._has_skipped = True
                self._stale_page = packet.pos
            self._next_offset = framing.next_ogg_page(self._data, packet.pos)
            self.last_offset = packet.pos
        elif self.format == "matroska" and packet.pos is not None:
            if self.last_offset is not None and packet.pos > self._next_offset + _MAX_FRAMING_BYTES:
                self._has_skipped = True
            self._next_offset = max(self._next_offset, packet.pos) + packet.size
            self.last_offset = packet.pos
            if packet.pts is not None:
                end_time = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                self.end_time = max(self.end_time, end_time)

    def _decode(self, packet: av.Packet) -> list[av.AudioFrame]:
        if packet.size > _MAX_FRAME_BYTES.get(self.format, packet.size):
            return []
        try:
            return [frame for frame in packet.decode() if isinstance(frame, av.AudioFrame)]
        except av.FFmpegError as error:
            self.error = error
            return []

    def _decoded(self, packet: av.Packet, frames: list[av.AudioFrame]) -> _DecodedPacket:
        lost_bytes = 0
        if self.format in _MAX_FRAME_BYTES and packet.pos is not None:
            offset = packet.pos
            if self.format == "aac":  # Its offsets leave out the bytes that FFmpeg passed over.
                first_bytes = bytes(packet)[:_SIGNATURE_BYTES]
                offset = framing.find(self._data, first_bytes, self.audio_end, self.file.tell())
            if self.last_packet is not None:
                lost_bytes = self.lost_bytes_before(offset)
            self.audio_end = max(self.audio_end, offset + packet.size)
            self.last_packet = packet
        follows_loss = self._has_skipped or self.error is not None
        self._has_skipped = False
        self.error = None
        has_stale_time = self._stale_page is not None and self._stale_page == self.last_offset
        return _DecodedPacket(packet, frames, follows_loss, lost_bytes, has_stale_time)


class Timeline:
    """A recording's frames and the silences between them. `damage` fills while they are read."""

    def __init__(self, data: MediaBytes, max_seconds: float) -> None:
        self._data = data
        self._max_seconds = max_seconds
        self._seconds = 0.0
        """The length of all that has been yielded."""
        self.damage: list[Damage] = []
        self.is_plain_samples = False
        """Whether any bytes would decode, so that only the sound can show damage."""

    def __iter__(self) -> Iterator[av.AudioFrame | Silence]:
        reader = _PacketReader(self._data)
        with reader.container:
            self.is_plain_samples = reader.format in ("wav", "w64", "aiff", "caf", "au")
            if reader.format in _MAX_FRAME_BYTES:
                yield from self._place_by_bytes(reader)
            else:
                yield from self._place_by_timestamps(reader)
            if reader.error and not self._seconds:
                raise reader.error
            if reader.file.gave_up or self._is_cut_short(reader):
                self.add_damage(self._seconds, None)

    def add_damage(self, start: float, end: float | None) -> None:
        """Lists a place. One that nearly touches the place before is joined to it."""
        if self.damage:
            last = self.damage[-1]
            touches = last.end is not None and 0 <= start - last.end < _JOIN_DAMAGE_SECONDS
            if touches or (len(self.damage) >= MAX_DAMAGE and end is not None):
                start = self.damage.pop().start
        self.damage.append(Damage(round(start, 2), end and round(end, 2)))

    def _place_by_timestamps(self, reader: _PacketReader) -> Iterator[av.AudioFrame | Silence]:
        origin = (reader.container.start_time or 0) / av.time_base
        last_time = origin
        held: list[av.AudioFrame] = []
        follows_loss = False
        for item in reader:
            if isinstance(item, Silence):
                yield item
                continue
            follows_loss |= item.follows_loss
            time = item.frames[0].time
            if item.has_stale_time and len(held) < _MAX_HELD_FRAMES:
                held += item.frames
                continue
            if time is not None:
                gap = time - _duration(held) - origin - self._seconds
                restarts = time < last_time - _MAX_OVERLAP_SECONDS
                if restarts or gap > self._max_seconds:
                    origin += gap
                elif gap > _MIN_GAP_SECONDS:
                    yield self._silence(gap, is_damage=follows_loss or reader.format == "flac")
                last_time = time
                follows_loss = False
            yield from self._audio(held + item.frames)
            held = []
        yield from self._audio(held)

    def _place_by_bytes(self, reader: _PacketReader) -> Iterator[av.AudioFrame | Silence]:
        seconds_per_byte = None
        for item in reader:
            if isinstance(item, Silence):
                yield item
                continue
            if item.lost_bytes:
                if seconds_per_byte is None:
                    seconds_per_byte = yield from self._seconds_per_lost_byte()
                seconds = item.lost_bytes * seconds_per_byte
                yield self._silence(seconds, is_damage=seconds > _MIN_GAP_SECONDS)
            yield from self._audio(item.frames)

    def _seconds_per_lost_byte(self) -> Generator[Silence, None, float]:
        """Reads the whole file once more, to learn how much time its lost bytes stood for."""
        reader = _PacketReader(self._data)
        seconds = 0.0
        decoded_bytes = 0
        lost_bytes = 0
        with reader.container:
            for item in reader:
                if isinstance(item, Silence):
                    yield item
                    continue
                seconds += _duration(item.frames)
                decoded_bytes += item.packet.size
                lost_bytes += item.lost_bytes
                if seconds > self._max_seconds:
                    break
            declared_seconds = (reader.container.duration or 0) / av.time_base
        # The bit rate may vary, so the mean is only an estimate. A header gives the exact time.
        declared_end = framing.declared_mp3_end(self._data, reader.audio_start or 0)
        is_whole = declared_end and abs(declared_end - reader.audio_end) < _MAX_FRAMING_BYTES
        if is_whole and lost_bytes and declared_seconds > seconds:
            return (declared_seconds - seconds) / lost_bytes
        return seconds / max(1, decoded_bytes)

    def _audio(self, frames: list[av.AudioFrame]) -> list[av.AudioFrame]:
        self._seconds += _duration(frames)
        return frames

    def _silence(self, seconds: float, is_damage: bool) -> Silence:
        if is_damage:
            self.add_damage(self._seconds, self._seconds + seconds)
        self._seconds += seconds
        return Silence(seconds)

    def _is_cut_short(self, reader: _PacketReader) -> bool:
        container = reader.container
        track = audio_track(container)
        audio_start = reader.audio_start or 0
        if reader.format == "wav":
            byte_rate = (track.bit_rate or 0) / 8
            return framing.missing_wav_bytes(self._data, audio_start) > byte_rate * _MIN_GAP_SECONDS
        if reader.format == "ogg":
            return framing.is_ogg_torn(self._data, reader.last_offset or 0)
        if reader.format == "matroska":
            # This length is that of the longest track, and may be an estimate from the bit rate.
            declared = (container.duration or 0) / av.time_base
            return reader.end_time < 0.98 * declared - 1
        if reader.format in _MAX_FRAME_BYTES:
            return self._lacks_its_last_frames(reader)
        if reader.format in ("flac", "mov", "aiff") and track.duration and track.time_base:
            end = float((track.duration + (track.start_time or 0)) * track.time_base)
            origin = (container.start_time or 0) / av.time_base
            return end - origin - self._seconds > _MIN_MISSING_END_SECONDS
        return reader.error is not None

    def _lacks_its_last_frames(self, reader: _PacketReader) -> bool:
        if reader.last_packet is None:
            return False
        declared_end = framing.declared_mp3_end(self._data, reader.audio_start or 0) or 0
        byte_rate = reader.audio_end / max(self._seconds, _MIN_GAP_SECONDS)
        missing_bytes = max(declared_end - len(self._data), 0)
        unread_bytes = reader.lost_bytes_before(len(self._data))
        if declared_end and abs(declared_end - reader.audio_end) < _MAX_FRAMING_BYTES:
            unread_bytes = 0  # All the audio is there, and what follows it is padding.
        if missing_bytes + unread_bytes > byte_rate * _MIN_MISSING_END_SECONDS:
            return True
        if reader.format == "aac":
            return bool(reader.error and unread_bytes)
        return framing.is_torn_mp3_frame(bytes(reader.last_packet))


def _duration(frames: list[av.AudioFrame]) -> float:
    return sum(frame.samples / (frame.sample_rate or 1) for frame in frames)

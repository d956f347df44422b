"""Times a running pipeline: throughput, first audio and stalls, beside their targets."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

import numpy as np

from omni_serve import AsyncOmni
from omni_serve.bench.playback import Player
from omni_serve.client.api import Priority
from omni_serve.client.stream import Stream
from omni_serve.errors import Overloaded
from omni_serve.voices.request import GivenVoice
from scripts.gpu.trial import PATIENCE_SECONDS, Trial

ARRIVALS_A_SECOND = 10
ARRIVALS_SECONDS = 15
P95_FIRST_AUDIO_TARGETS = {"qwen3-tts": 0.025}
"""By pipeline, for text that arrives at that rate. Qwen3-TTS's is for the 1.7B."""
ANSWER_TARGETS = {"qwen3-omni": 0.25}
"""By pipeline, the seconds from a question to the first audio of its answer."""
QUESTION = "Tell me about the sea in two sentences."


@dataclass
class Playback:
    first_audio: float
    wall: float
    player: Player


async def listen(start: Callable[[], Stream], delay: float = 0) -> Playback | None:
    """Stream one reply after `delay` seconds. Returns None if the server refuses it."""
    await asyncio.sleep(delay)
    started = time.perf_counter()
    times = []
    player = Player()
    try:
        async with start() as stream:
            async for delta in stream:
                if delta.audio is not None:
                    times.append(time.perf_counter() - started)
                    player.receive(times[-1], (delta.audio * 32767).astype("<i2").tobytes())
    except Overloaded:
        return None
    return Playback(times[0], times[-1], player)


@dataclass
class Load:
    """Reads `texts` aloud in turn, on a pipeline of the name `config`."""

    trial: Trial
    omni: AsyncOmni
    config: str
    texts: Sequence[str]
    voice: GivenVoice = None

    @property
    def crowds(self) -> tuple[int, ...]:
        if self.trial.tiny:
            return (1, 4)
        return (1, 8, 64)

    async def time_all(self) -> None:
        timings = [self._time_throughput, self._time_listeners]
        if self.config in P95_FIRST_AUDIO_TARGETS:
            timings.append(self._time_arrivals)
        if self.config in ANSWER_TARGETS:
            timings.append(self._time_answers)
        for timing in timings:
            with self.trial.attempt(f"The load runs: {timing.__name__.removeprefix('_time_')}"):
                await asyncio.wait_for(timing(), PATIENCE_SECONDS)

    def _read(self, text: str, priority: Priority = "live") -> Stream:
        return self.omni.stream(text, verbatim=True, voice=self.voice, priority=priority, seed=0)

    def _first(self, count: int) -> list[str]:
        return list(islice(cycle(self.texts), count))

    async def _listen_to_all(self, delays: Sequence[float]) -> list[Playback]:
        """Start a listener after each delay, and return those that were not refused."""
        starts = [partial(self._read, text) for text in self._first(len(delays))]
        everyone = await asyncio.gather(*map(listen, starts, delays))
        return [one for one in everyone if one]

    async def _time_throughput(self) -> None:
        texts = self._first(self.crowds[-1])
        started = time.perf_counter()
        results = await asyncio.gather(*(self._read(text, "batch").result() for text in texts))
        wall = time.perf_counter() - started
        seconds = 0.0
        num_audible = 0
        for result in results:
            if result.audio is not None and result.sample_rate:
                seconds += len(result.audio) / result.sample_rate
                num_audible += result.audio.std() > 0.01
        found = f"{num_audible} of {len(texts)}"
        self.trial.check("Replies are finite and audible", num_audible == len(texts), found)
        self.trial.figure(
            f"Seconds of audio a second, {len(texts)} at once", f"{seconds / wall:.1f}"
        )

    async def _time_listeners(self) -> None:
        """Each crowd arrives evenly over one second."""
        for count in self.crowds:
            heard = await self._listen_to_all([index / count for index in range(count)])
            title = f"{count} listening:"
            first = [1000 * one.first_audio for one in heard]
            found = f"{np.median(first):.0f} ms, at worst {max(first):.0f}"
            self.trial.figure(f"{title} first audio", found)
            factor = np.median([one.wall / one.player.seconds for one in heard])
            self.trial.figure(f"{title} real-time factor", f"{factor:.2f}")
            stalls = sum(one.player.stalls for one in heard)
            refused = count - len(heard)
            found = f"{stalls}, and {refused} refused"
            self.trial.figure(f"{title} stalls", found, "none", not stalls + refused)

    async def _time_arrivals(self) -> None:
        """The requests arrive at random."""
        count = 4 if self.trial.tiny else ARRIVALS_A_SECOND * ARRIVALS_SECONDS
        delays = np.random.default_rng(0).exponential(1 / ARRIVALS_A_SECOND, count).cumsum()
        heard = await self._listen_to_all(delays.tolist())
        first = np.percentile([one.first_audio for one in heard], 95)
        refused = count - len(heard)
        target = P95_FIRST_AUDIO_TARGETS[self.config]
        self.trial.figure(
            f"{ARRIVALS_A_SECOND} requests a second: p95 first audio",
            f"{1000 * first:.0f} ms, and {refused} refused",
            f"under {1000 * target:.0f} ms, for the 1.7B",
            first < target and not refused,
        )

    async def _time_answers(self) -> None:
        """The thinker writes the replies, to one question at a time."""
        first = []
        for seed in range(1 if self.trial.tiny else 5):
            ask = partial(self.omni.stream, QUESTION, seed=seed, sampling={"max_tokens": 24})
            heard = await listen(ask)
            assert heard is not None, "a lone question was refused"
            first.append(heard.first_audio)
        target = ANSWER_TARGETS[self.config]
        self.trial.figure(
            "A question: first audio",
            f"{1000 * np.median(first):.0f} ms, at worst {1000 * max(first):.0f}",
            f"under {1000 * target:.0f} ms",
            bool(np.median(first) < target),
        )

"""Times a Whisper peer. Its script imports this from beside it, in the peer's own environment."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def time_cases(
    hear: Callable[[bytes], str], cases: dict[str, list[list[bytes]]], workers: int
) -> dict[str, list[tuple[float, list[str]]]]:
    """For each case but "warm-up", the seconds and the transcripts of each round of files."""

    def timed(files: list[bytes]) -> tuple[float, list[str]]:
        began = time.perf_counter()
        texts = list(pool.map(hear, files))
        return time.perf_counter() - began, texts

    with ThreadPoolExecutor(workers) as pool:
        timed(cases.pop("warm-up")[0])
        return {name: [*map(timed, rounds)] for name, rounds in cases.items()}

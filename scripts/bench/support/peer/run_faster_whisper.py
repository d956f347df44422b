"""Runs faster-whisper, in its own environment, in one layout of threads.

It reads a pickled request from stdin, and writes each case's timed rounds to stdout.
"""

import io
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from faster_whisper import BatchedInferencePipeline, WhisperModel


def main() -> None:
    folder, language, (threads, workers, batched), cases = pickle.load(sys.stdin.buffer)
    model = WhisperModel(folder, "cpu", 0, "int8", cpu_threads=threads, num_workers=workers)
    transcribe = BatchedInferencePipeline(model).transcribe if batched else model.transcribe

    def hear(file: bytes) -> str:
        segments, _ = transcribe(io.BytesIO(file), language=language, beam_size=1, best_of=1)
        return "".join(segment.text for segment in segments)

    def timed(files: list[bytes]) -> tuple[float, list[str]]:
        began = time.perf_counter()
        texts = list(pool.map(hear, files))
        return time.perf_counter() - began, texts

    with ThreadPoolExecutor(workers) as pool:
        timed(cases.pop("warm-up")[0])
        results = {name: [*map(timed, rounds)] for name, rounds in cases.items()}
    pickle.dump(results, sys.stdout.buffer)


if __name__ == "__main__":
    main()

"""Runs faster-whisper, in its own environment, in one layout of threads.

It reads a pickled request from stdin, and writes each case's timed rounds to stdout.
"""

import io
import pickle
import sys

from faster_whisper import BatchedInferencePipeline, WhisperModel
from timing import time_cases


def main() -> None:
    folder, language, (threads, workers, batched), cases = pickle.load(sys.stdin.buffer)
    model = WhisperModel(folder, "cpu", 0, "int8", cpu_threads=threads, num_workers=workers)
    transcribe = BatchedInferencePipeline(model).transcribe if batched else model.transcribe

    def hear(file: bytes) -> str:
        segments, _ = transcribe(io.BytesIO(file), language=language, beam_size=1, best_of=1)
        return "".join(segment.text for segment in segments)

    pickle.dump(time_cases(hear, cases, workers), sys.stdout.buffer)


if __name__ == "__main__":
    main()

"""Runs Whisper on OpenVINO GenAI, in its own environment, in one layout of threads.

It reads a pickled request from stdin, and writes each case's timed rounds to stdout.
"""

import io
import pickle
import sys
import wave
from queue import SimpleQueue

import numpy as np
from openvino_genai import WhisperPipeline
from timing import time_cases


def main() -> None:
    folder, language, (threads, workers, precision), cases = pickle.load(sys.stdin.buffer)
    properties = {"INFERENCE_NUM_THREADS": threads}
    if workers > 1:  # Otherwise every worker would be pinned to the first core.
        properties["ENABLE_CPU_PINNING"] = False
    if precision != "auto":
        properties["INFERENCE_PRECISION_HINT"] = precision
    idle: SimpleQueue[WhisperPipeline] = SimpleQueue()
    for _ in range(workers):
        idle.put(WhisperPipeline(folder, "CPU", **properties))

    def hear(file: bytes) -> str:
        with wave.open(io.BytesIO(file)) as wav:
            pcm = np.frombuffer(wav.readframes(wav.getnframes()), "<i2")
        samples = (pcm / 32768).tolist()
        pipeline = idle.get()
        result = pipeline.generate(samples, language=f"<|{language}|>", task="transcribe")
        idle.put(pipeline)
        return result.texts[0]

    pickle.dump(time_cases(hear, cases, workers), sys.stdout.buffer)


if __name__ == "__main__":
    main()

"""kokoro-onnx as a worker, in an environment of its own: a sentence a line in, its samples out."""

import struct
import sys

import numpy as np
import onnxruntime
from kokoro_onnx import Kokoro

PAUSE = 6000
"""The samples that it puts between the sentences of one text."""

if __name__ == "__main__":
    graph, voices, voice, threads = sys.argv[1:]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    kokoro = Kokoro.from_session(onnxruntime.InferenceSession(graph, options), voices)
    while sentence := input():
        audio = np.pad(kokoro.create(sentence, voice)[0], (0, PAUSE)).astype(np.float32)
        sys.stdout.buffer.write(struct.pack("q", audio.nbytes) + audio.tobytes())
        sys.stdout.buffer.flush()

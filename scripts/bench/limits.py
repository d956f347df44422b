"""How far each default stage, and Kokoro, is from this machine's limit, on one core."""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import numpy as np
from llvmlite import ir

from omni_serve.generation.int8.runner import Int8Runner
from omni_serve.generation.runner import Feed
from omni_serve.kernels.code import I8, I32, LANES, POINTER, Array, Code, Variable
from omni_serve.kernels.convolution import Convolution
from omni_serve.kernels.int8 import products
from omni_serve.kernels.int8.target import Target
from omni_serve.kernels.llama.checkpoint import Architecture
from omni_serve.kernels.processor import aligned
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import checkpoint_folder
from omni_serve.loading.onnx.builder import Builder, attributes, floats
from omni_serve.loading.onnx.convolution import Convolutions
from omni_serve.loading.onnx.session import open_session
from omni_serve.models.causal_lm.engine import CausalLM
from omni_serve.models.kokoro.decoder import Decoder
from omni_serve.models.kokoro.engine import FRAME, SAMPLE_RATE, KokoroHalf
from omni_serve.models.kokoro.generator import Generator
from omni_serve.models.kokoro.graph import Graph
from omni_serve.models.piper import voice
from omni_serve.models.piper.graph import VoiceGraph
from omni_serve.models.piper.streaming import make_streaming
from omni_serve.models.piper.talker import TalkerModel
from omni_serve.models.piper.vocoder import Decoding, Vocoder, VocoderModel
from scripts.bench.support.report import Report

SENTENCE = "After a week of steady rain the river had risen almost to the old stone bridge."
COLUMNS = "Takes", "Limit", "Share of the limit's speed"
CONTEXT = 80
"""The positions that each stream has behind it: the mean in `compare`'s thinker rows."""


def fastest(work: Callable[[], object], times: int = 20) -> float:
    def once() -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(once() for _ in range(times))


def row(report: Report, name: str, took: float, limit: float) -> None:
    cells = f"{1000 * took:.1f} ms", f"{1000 * limit:.1f} ms", f"{limit / took:.0%}"
    report.row(name, *cells, seconds=took, limit=limit)


def peak_flops(size: int = 1024) -> float:
    """The rate of one large float32 product with weights packed ahead of time."""
    builder, square = Builder(), np.ones((size, size), np.float32)
    product = builder.op("MatMul", "x", builder.weight(square))
    session = open_session(builder.assemble([floats("x")], [floats(product)]))
    return 2 * size**3 / fastest(lambda: session.run(None, {"x": square}), 30)


def tiled_products(graph: VoiceGraph) -> dict[tuple[int, ...], float]:
    """For each shape of kernel that the rewriting tiles: its products for a pair of channels."""
    with patch.object(Convolutions, "tiled", autospec=True, side_effect=Convolutions.tiled) as spy:
        graph.talker()
        make_streaming(graph)
    counts = {}
    for call in spy.call_args_list:
        kernel, (into, for_kernel, back) = call.args[2], call.args[5]
        parts = math.ceil(kernel.shape[2] / for_kernel.shape[1])
        counts[kernel.shape] = parts * len(into) / len(back)
    return counts


def flops_a_column(graph: VoiceGraph, outputs: list[str], given: set[str]) -> float:
    """The convolutions' products for one phoneme or frame, less those that Winograd saves."""
    total, columns, tiled = 0.0, 1, tiled_products(graph)
    for node in graph.needed_for(outputs, given):
        if node.op_type in ("Conv", "ConvTranspose"):
            made, read, width = graph.weights[node.input[1]].dims
            total += 2 * columns * made * read * tiled.get((made, read, width), width)
            columns *= attributes(node)["strides"][0]
    return total


def piper(report: Report) -> None:
    files = voice.find(str(Vocoder.default_model), voice.DEFAULT)
    graph, talker, vocoder = VoiceGraph(files.graph), TalkerModel(files), VocoderModel(files)
    ids, random = talker.phonemizer.sounds(SENTENCE, []).ids, np.random.default_rng(0)
    sentence = talker.run(ids, random)
    frames = int(sentence["durations"].sum())

    def decode() -> None:
        decoding = Decoding(vocoder, sentence, random)
        while not decoding.done:
            decoding.next(Vocoder.Args().chunk_frames)

    first_half = [graph.means, graph.durations]
    needs = {
        "Talker": len(ids) * flops_a_column(graph, first_half, set()),
        "Vocoder": frames * flops_a_column(graph, [graph.audio], {graph.latents, *first_half}),
    }
    took = {"Talker": fastest(lambda: talker.run(ids, random)), "Vocoder": fastest(decode)}
    peak, seconds = peak_flops(), frames * talker.frame_seconds
    report.note(f"float32 products: {peak / 1e9:.0f} GFLOP/s", flops=peak)
    report.table("Piper", *COLUMNS)
    for name, flops in needs.items():
        row(report, f"{name}, a second of audio", took[name] / seconds, flops / peak / seconds)


def kernel_seconds(write: Callable[[Array], list[Variable]], size: int) -> float:
    """`write` makes the code that reads so many bytes, and returns its sums."""
    code, cpu = Code(ir.Module(), "kernel", [POINTER]), Target.here()
    data = Array(code, code.function.args[0], I32)
    for n, total in enumerate(write(data)):
        data[n * LANES] = total.value  # or the work would be optimised away
    code.builder.ret_void()
    kernel, memory = cpu.load(cpu.compile(str(code.function.module)), "kernel", 1), aligned(size)
    memory[:] = 1
    return fastest(lambda: kernel(memory.ctypes.data), 10)


def bytes_a_second(size: int = 1 << 29, streams: int = 4) -> float:
    """The rate of reading an array far larger than any cache, in several places at once."""

    def write(data: Array) -> list[Variable]:
        total, part = Variable(data.code.zeros(I32)), size // 4 // streams
        for at in data.code.range(0, part, LANES):
            for n in range(streams):
                total.value += data.vector(at + n * part)
        return [total]

    return size / kernel_seconds(write, size)


def products_a_second(size: int = 1 << 14, times: int = 50_000) -> float:
    """The multiply-adds of the kernels' dot product alone, on numbers in the nearest cache."""
    cpu = Target.here()
    tokens = 8 if "vnni" in cpu.products else 2

    def write(data: Array) -> list[Variable]:
        sums = [Variable(data.code.zeros(I32)) for _ in range(tokens)]
        for _ in data.code.range(0, times):
            for at in data.code.range(0, size // 4, 4 * LANES):
                weights = [data.vector(at + n * LANES).bits(I8, 64) for n in range(4)]
                for token, total in enumerate(sums):
                    own = [data[at + 4 * token + n].spread().bits(I8, 64) for n in range(4)]
                    total.value = products.dot(cpu, total.value, weights, own, data[at + token])
        return sums

    return size * times * tokens / kernel_seconds(write, size)


def thinker(report: Report) -> None:
    """Reports each pass's time, its limit, and their ratio.

    The limit is the time to read the weights, keys and values once, or to multiply by the
    weights, whichever is longer.
    """
    folder = checkpoint_folder(CausalLM.default_model)
    model = Architecture.read(folder)
    runner, head = Int8Runner(model, folder, 1), model.vocab_size * model.width
    body = model.weights - head
    position_bytes = 2 * model.layers * model.kv_heads * model.head_size * 2

    prompt, ids = list(range(100, 100 + CONTEXT)), [str(n) for n in range(16)]
    for id in ids:
        known = runner.open(id, prompt, CONTEXT + 1, False)
        runner.forward([Feed(id, known, prompt[known:], True)])
    steps = [Feed(id, CONTEXT, [7], True) for id in ids]
    passes = {
        "a step of 1 stream": steps[:1],
        "a step of 16 streams": steps,
        f"a prompt of {CONTEXT} tokens": [Feed(ids[0], 0, prompt, True)],
    }
    bandwidth, rate = bytes_a_second(), products_a_second()
    rates = f"memory: {bandwidth / 1e9:.1f} GB/s; int8 products: {2 * rate / 1e9:.0f} GOP/s"
    report.note(rates, bytes_a_second=bandwidth, int8_ops=2 * rate)
    report.table("Thinker", *COLUMNS)
    for name, feeds in passes.items():
        reading = (body + head + position_bytes * sum(feed.start for feed in feeds)) / bandwidth
        multiplying = sum(body * len(feed.tokens) + head for feed in feeds) / rate
        limit, took = max(reading, multiplying), fastest(partial(runner.forward, feeds))
        row(report, name.capitalize(), took, limit)


def kokoro(report: Report) -> None:
    """Both halves in float32, on random features. The limit counts the tiles' products alone."""
    graph = Graph(hub.fetch(KokoroHalf.default_model, "onnx/model.onnx"))
    decoder, generator, frames = Decoder(graph, True), Generator(graph, True), 160
    random = np.random.default_rng(0)

    def draw(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, dtype=np.float32)

    style = draw(256) / 10
    works: dict[str, Callable[[], object]] = {
        "Decoder": partial(decoder, draw(frames, 514), draw(frames, 64), style, 1),
        "Generator": partial(generator, draw(frames, 2, 512), draw(frames, FRAME), style, {}),
    }
    peak, seconds = peak_flops(), frames * FRAME / SAMPLE_RATE
    report.table("Kokoro", *COLUMNS)
    for name, work in works.items():
        real = Convolution.__call__
        with patch.object(Convolution, "__call__", autospec=True, side_effect=real) as spy:
            work()
        calls = [(call.args[0].block, len(call.args[1])) for call in spy.call_args_list]
        flops = sum(2 * b.inputs * b.outputs * b.points * rows / b.tile for b, rows in calls)
        row(
            report, f"{name}, a second of audio", fastest(work, 5) / seconds, flops / peak / seconds
        )


def run(args: argparse.Namespace, report: Report) -> None:
    thinker(report)
    piper(report)
    kokoro(report)

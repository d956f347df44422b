"""Steps of fixed shapes, replayed as CUDA graphs.

A small step's time goes into launching its kernels, and a graph launches them all at once. It
holds addresses and shapes, so a batch is padded to one of a few sizes, its bucket.
"""

import logging
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from omni_serve.generation.torch.args import GraphsSetting

log = logging.getLogger(__name__)

StepInput: TypeAlias = "torch.Tensor | int | None"
"""A tensor is copied into the graph. Any other input selects a graph, as a tensor's shape does."""
ResultT = TypeVar("ResultT")


def buckets(most: int, least: int = 1) -> list[int]:
    """Sizes that double from `least`, and end with `most`."""
    sizes = []
    size = least
    while size < most:
        sizes.append(size)
        size *= 2
    return [*sizes, most]


def bucket(size: int, most: int, least: int = 1) -> int:
    """The smallest of `buckets` that holds `size`."""
    return min(room for room in buckets(most, least) if room >= size)


@dataclass(frozen=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    inputs: list[StepInput]
    result: Any


class Graphs:
    """Runs one stage's steps. Their graphs share one pool of memory."""

    def __init__(self, device: torch.device, setting: GraphsSetting) -> None:
        on_cuda = device.type == "cuda"
        self.enabled = on_cuda if setting == "auto" else setting
        """Whether the caller is to pad its steps to buckets."""
        self._device = device
        self._captured: dict[Hashable, _Captured] = {}
        self.capturing = self.enabled and on_cuda
        """Whether `capture` records graphs."""
        if self.capturing:
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(device)

    @torch.inference_mode()
    def capture(self, step: Callable[..., object], *inputs: StepInput) -> bool:
        """Record the graph for inputs like these, and return whether there now is one.

        After a failure there are no graphs at all, and `enabled` is False.

        This also runs the step, so the inputs must be all padding. Capture every bucket at the
        start, and the largest first, so that the others fit in its memory.

        There is a graph for each `step`, each shape of the tensors and each value of the other
        inputs. So `step` must read no tensor's value on the host, draw no random numbers, and
        change nothing but tensors, in place.
        """
        if not self.capturing:
            return False
        # The copies become the graph's input buffers, which the caller must not own.
        buffers = on_device(inputs, self._device, copy=True)
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        graph = torch.cuda.CUDAGraph()
        try:
            # This also restores the stream after a failure, which `torch.cuda.graph` does not.
            with torch.cuda.stream(self._stream):
                step(*buffers)  # Libraries set themselves up in a first call, outside any graph.
                main.wait_stream(self._stream)
                # The stage's other threads may use CUDA meanwhile.
                with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                    result = step(*buffers)
        except Exception:
            # A failure can leave torch's allocator unfit for another capture. And when torch
            # destroys the failed graph, it frees the cuBLAS workspace that the earlier ones use.
            self.capturing = False
            self.enabled = False
            self._captured.clear()
            log.warning("no CUDA graph could be captured, so steps run eagerly", exc_info=True)
            return False
        graph.replay()  # A graph's first launch uploads it to the device, which is slow.
        self._captured[_key(step, inputs)] = _Captured(graph, buffers, result)
        return True

    @torch.inference_mode()
    def run(self, step: Callable[..., ResultT], *inputs: StepInput) -> ResultT:
        """Replay the graph for these inputs, or else call the step. This never captures.

        The next `run`, of any step, may overwrite the result.
        """
        captured = self._captured.get(_key(step, inputs))
        if captured is None:
            return step(*on_device(inputs, self._device))
        for buffer, given in zip(captured.inputs, inputs, strict=True):
            if isinstance(buffer, torch.Tensor):
                buffer.copy_(given, non_blocking=True)
        captured.graph.replay()
        return captured.result


def on_device(
    inputs: Iterable[StepInput], device: torch.device, copy: bool = False
) -> list[StepInput]:
    """Move the tensors among a step's inputs to a device."""
    moved = []
    for value in inputs:
        if isinstance(value, torch.Tensor):
            value = value.to(device, copy=copy)
        moved.append(value)
    return moved


def _key(step: Callable[..., object], inputs: Iterable[StepInput]) -> Hashable:
    return (step, *map(_signature, inputs))


def _signature(value: StepInput) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    return value

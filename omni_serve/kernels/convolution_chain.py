"""Runs many convolutions in one call.

A kernel drives the interpreter out of the caches, so the Python between two short convolutions
takes a good part of their time, and it holds the GIL.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from omni_serve.kernels.code import I64, POINTER, Array, Code, Value
from omni_serve.kernels.convolution import Convolution, locate, thread_scratch_address
from omni_serve.kernels.convolution_kernel import ARRAY_ARGUMENTS, INTEGER_ARGUMENTS, PROCESSOR
from omni_serve.kernels.processor import aligned_empty_floats

_ZEROS = ""
"""The name of a row of zeros, which takes the place of a missing residual."""


class Step(NamedTuple):
    """`target = convolution(source) + plus`, where each string is the name of a signal."""

    convolution: Convolution
    source: str
    target: str
    plus: tuple[str, ...] = ()


class _Call(NamedTuple):
    """A step as the machine code reads it. Its signals are given by their numbers."""

    function: int
    activation: int
    weights: int
    bias: int
    x: int
    y: int
    residual_a: int
    residual_b: int
    pad: int
    dilation: int
    group_rows: int
    out_channels: int


class ConvolutionChain:
    """Convolutions that keep the length, and that read and overwrite named signals in turn."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self._channels: dict[str, int] = {}
        self._inputs: set[str] = set()
        """The signals that are read before they are written."""
        for step in steps:
            block = step.convolution.block
            if step.convolution.added_rows or step.source == step.target or len(step.plus) > 2:
                raise ValueError(f"a chain cannot compute its signal {step.target!r}")
            self._inputs |= {step.source, *step.plus} - self._channels.keys()
            uses = dict.fromkeys((step.target, *step.plus), block.out_channels)
            for name, channels in [(step.source, block.x_channels), *uses.items()]:
                if self._channels.setdefault(name, channels) != channels:
                    raise ValueError(f"the signal {name!r} has two numbers of channels")
        self._only_added = self._inputs - {
            name for step in steps for name in (step.source, step.target)
        }
        self._zeros = np.zeros(max(self._channels.values()), np.float32)
        self._scratch_floats = max(step.convolution.block.scratch_floats for step in steps)
        self._calls = np.array([self._call(step) for step in steps], np.int64)

    def __reduce__(self) -> tuple[type, tuple[Sequence[Step]]]:
        """Addresses hold only in this process."""
        return ConvolutionChain, (self.steps,)

    def apply(self, inputs: Mapping[str, np.ndarray], threads: int = 1) -> dict[str, np.ndarray]:
        """Returns all the signals after the last step. It may overwrite `inputs`.

        An input that is only ever added may be one row. The result is the same, to the bit, for
        any number of threads.
        """
        if inputs.keys() != self._inputs:
            raise ValueError(f"expected the signals {sorted(self._inputs)}, not {sorted(inputs)}")
        signals = dict(inputs)
        if threads > 1:
            for convolution, source, target, plus in self.steps:
                residuals = [signals[name] for name in plus]
                signals[target] = convolution.apply(signals[source], threads, residuals)
            return signals

        length = len(signals[self.steps[0].source])
        places: list[int] = []
        for name, channels in self._channels.items():
            if name not in signals:
                signals[name] = aligned_empty_floats(length, channels)
            places += locate(signals[name], length, channels, name in self._only_added)
        places += [self._zeros.ctypes.data, 0]
        table = np.array(places, np.int64)
        scratch_at = thread_scratch_address(self._scratch_floats)
        _compiled()(self._calls.ctypes.data, len(self.steps), table.ctypes.data, length, scratch_at)
        return signals

    def _call(self, step: Step) -> _Call:
        numbers = {name: number for number, name in enumerate([*self._channels, _ZEROS])}
        first, second, *_ = [*step.plus, _ZEROS, _ZEROS]
        convolution = step.convolution
        addresses = convolution.addresses
        return _Call(
            function=addresses.function,
            activation=addresses.activation,
            weights=addresses.weights,
            bias=addresses.bias,
            x=numbers[step.source],
            y=numbers[step.target],
            residual_a=numbers[first],
            residual_b=numbers[second],
            pad=convolution.pad,
            dilation=convolution.dilation,
            group_rows=convolution.block.group_rows(convolution.dilation),
            out_channels=convolution.block.out_channels,
        )


@cache
def _compiled() -> Callable[..., None]:
    return PROCESSOR.load(PROCESSOR.compile_cached("convolution chain", source), "chain", 5)


def source() -> str:
    """The loop over the calls. `places` holds each signal's address, and then its stride."""
    code = Code(ir.Module(), "chain", [POINTER, I64, POINTER, I64, I64])
    raw_calls, raw_count, raw_places, raw_length, raw_scratch = code.function.args
    places = Array(code, raw_places, I64)
    length = Value(code, raw_length)
    zero = length.like(0)
    names = ARRAY_ARGUMENTS + INTEGER_ARGUMENTS
    kernel_type = ir.FunctionType(ir.VoidType(), [I64] * len(names))
    for index in code.range(0, Value(code, raw_count)):
        fields = Array(code, raw_calls, I64) + index * len(_Call._fields)
        call = {name: fields[at] for at, name in enumerate(_Call._fields)}
        arguments = {
            **call,
            **{name: places[2 * call[name]] for name in ("x", "y", "residual_a", "residual_b")},
            "moments": zero,
            "scratch": Value(code, raw_scratch),
            "first_row": zero - call["pad"],
            "input_length": length,
            "rows_left": length,
            "num_groups": (length + call["group_rows"] - 1) // call["group_rows"],
            "stride_a": places[2 * call["residual_a"] + 1],
            "stride_b": places[2 * call["residual_b"] + 1],
            "first_column": zero,
            "end_column": call["out_channels"],
            "wants_moments": zero,
        }
        kernel = call["function"].convert(ir.PointerType(kernel_type), "inttoptr")
        code.builder.call(kernel.raw, [arguments[name].raw for name in names])
    return code.finish()

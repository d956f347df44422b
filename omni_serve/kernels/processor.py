"""Compiles LLVM source for a processor, and loads the machine code."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from omni_serve.loading import disk_cache

CACHE_LINE_BYTES = 64

_AT_HWCAP = 16
_HWCAP_ASIMDDP = 1 << 20


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: tuple[str, ...]

    @classmethod
    def host(cls) -> Self:
        triple = llvm.get_process_triple()
        name = llvm.get_host_cpu_name()
        is_arm = triple.startswith(("aarch64", "arm64"))
        if is_arm and "apple" in triple:  # LLVM may list no features there.
            return cls(triple, name, ("+dotprod",))
        features = llvm.get_host_cpu_features()
        if is_arm:
            features["dotprod"] = _linux_reports_dot_product()  # LLVM does not list it.
        return cls(triple, name, tuple(features.flatten().split(",")))

    def compile(self, source: str) -> bytes:
        """Returns the object code for a module of LLVM source."""
        machine = self._target_machine()
        module = llvm.parse_assembly(source)
        module.triple = self.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        # The kernels are unrolled and vectorised by hand.
        options.loop_unrolling = False
        options.loop_vectorization = False
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        return machine.emit_object(module)

    def compile_cached(
        self, description: str, write_source: Callable[[], str], *source_folders: Path
    ) -> bytes:
        """Like `compile`, through the disk cache.

        What `write_source` returns must follow from `description`, from this package's code and
        from the code in `source_folders`.
        """
        key = disk_cache.key(f"{description} {self} {llvmlite.__version__}", [], *source_folders)
        return disk_cache.get_or_build(
            key, lambda: self.compile(write_source()), however_small=True
        )

    def load(self, object_code: bytes, name: str, num_arguments: int) -> Callable[..., None]:
        """Returns a function that takes addresses or 64-bit integers, and releases the GIL."""
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._target_machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * num_arguments)
        function = signature(engine.get_function_address(name))
        # The engine owns the machine code, so it must live as long as the function.
        function.engine = engine  # type: ignore[attr-defined]
        return function

    def _target_machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.name, ",".join(self.features), opt=3, jit=True)


def _linux_reports_dot_product() -> bool:
    """Whether every core of this ARM machine has the instructions for 8-bit dot products."""
    capabilities = ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP))
    return bool(capabilities & _HWCAP_ASIMDDP)


def aligned_zeros(num_bytes: int) -> np.ndarray:
    """Returns zeroed bytes that start at a cache line, so that no vector lies across two."""
    return _align(np.zeros(num_bytes + CACHE_LINE_BYTES, np.uint8), num_bytes)


def aligned_empty_floats(rows: int, columns: int) -> np.ndarray:
    """Like `np.empty` for float32, but starting at a cache line."""
    num_bytes = 4 * rows * columns
    memory = _align(np.empty(num_bytes + CACHE_LINE_BYTES, np.uint8), num_bytes)
    return memory.view(np.float32).reshape(rows, columns)


def _align(memory: np.ndarray, num_bytes: int) -> np.ndarray:
    start = -memory.ctypes.data % CACHE_LINE_BYTES
    return memory[start : start + num_bytes]

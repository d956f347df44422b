"""Compiles what `Code` has written for a processor, and loads the result."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import llvmlite.binding as llvm
import numpy as np


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: tuple[str, ...]

    @classmethod
    def here(cls) -> Self:
        triple, name = llvm.get_process_triple(), llvm.get_host_cpu_name()
        if triple.startswith("arm64-apple"):  # where LLVM may list no features
            return cls(triple, name, ("+dotprod",))
        return cls(triple, name, tuple(llvm.get_host_cpu_features().flatten().split(",")))

    def compile(self, source: str) -> bytes:
        module, machine = llvm.parse_assembly(source), self._machine()
        module.triple, module.data_layout = self.triple, str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = False  # the kernels do their own
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        return machine.emit_object(module)

    def load(self, compiled: bytes, name: str, addresses: int) -> Callable[..., None]:
        """A function of so many `addresses`, which lets go of the GIL."""
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(compiled))
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * addresses)
        function: Any = signature(engine.get_function_address(name))
        function.engine = engine  # which owns the code
        return function

    def _machine(self) -> Any:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.name, ",".join(self.features), opt=3, jit=True)


def aligned(size: int) -> np.ndarray:
    """Bytes of zero, from the start of a cache line."""
    spare = np.zeros(size + 64, np.uint8)
    return spare[-spare.ctypes.data % 64 :][:size]

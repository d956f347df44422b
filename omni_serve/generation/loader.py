"""Chooses what runs a stage's model, and starts it: the int8 kernels, torch, or vLLM.

Each runner's libraries are imported only once it is chosen, because torch takes seconds to import.
"""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import psutil

from omni_serve.config.schema import Stage
from omni_serve.engines.base import Setup
from omni_serve.errors import ConfigError
from omni_serve.generation.backend import Backend
from omni_serve.generation.loop import Loop
from omni_serve.generation.runner import TokenRunner
from omni_serve.generation.slots import SlotLayout
from omni_serve.generation.torch.args import CacheArgs, GraphArgs, PrefixCacheArgs, TalkerArgs
from omni_serve.generation.vllm.launch import VllmArgs
from omni_serve.kernels.int8.checks import UnsupportedModel
from omni_serve.loading.cgroups import usable_memory
from omni_serve.loading.checkpoint import as_ids, eos_token_ids

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger("omni_serve")

ModelT = TypeVar("ModelT")
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # CUDA, ROCm, and either under WSL
_PREFIX_CACHE_SHARE = 1 / 8
_SLOT_LOGITS_PROCESSOR = "omni_serve.generation.vllm.slots:SlotLogitsProcessor"


@dataclass(frozen=True)
class LanguageModel:
    """A language model that is ready to generate."""

    backend: Backend
    eos_ids: list[int]


def choose_runner(
    setup: Setup,
    *,
    load_int8: Callable[[], ModelT],
    load_torch: Callable[[], ModelT],
    load_vllm: Callable[[], ModelT] | None = None,
) -> ModelT:
    """Load a stage's model with the loader that its `dtype` and `devices` call for.

    `load_vllm` is given only if the stage asks for vLLM. `load_int8` raises UnsupportedModel for a
    model that the kernels must not take. Under `dtype: auto` torch then runs it, and under
    `dtype: int8` the stage is refused with the reason.
    """
    stage = setup.stage
    if load_vllm is not None:
        if stage.dtype == "int8":
            raise ConfigError(f"{setup.name}.dtype: int8 is for our own kernels, and not for vLLM")
        return load_vllm()
    if stage.dtype == "int8":
        if stage.devices not in ("auto", "cpu"):
            raise ConfigError(f"{setup.name}.dtype: int8 runs only on the CPU; set devices to cpu")
        try:
            return load_int8()
        except UnsupportedModel as reason:
            raise ConfigError(f"dtype int8 is not possible here: {reason}") from None
    if stage.dtype == "auto" and runs_on_cpu(stage):
        try:
            return load_int8()
        except UnsupportedModel as reason:
            log.info("%s runs on torch and not in int8: %s", setup.name, reason)
    return load_torch()


def start_loop(setup: Setup, runner: TokenRunner, prefix_cache_gib: float | None) -> Loop:
    """Put a language model's runner in a loop, with a prefix cache if the runner can have one."""
    if prefix_cache_gib is not None:
        cache_bytes = int(prefix_cache_gib * 2**30)
        if cache_bytes > usable_memory():
            raise ConfigError(
                f"{setup.name}.engine_args.prefix_cache_gib asks for {prefix_cache_gib:g} GiB, and "
                f"there are only {usable_memory() / 2**30:.1f} of memory. Lower it"
            )
    elif runner.chunking_changes_results:
        cache_bytes = 0  # A hit cuts the prompt elsewhere, and a lone request must be repeatable.
    else:
        room = min(_PREFIX_CACHE_SHARE * usable_memory(), psutil.virtual_memory().available / 2)
        cache_bytes = int(room / setup.stage.replicas)
    return Loop(runner, setup.stage.max_batch_tokens, cache_bytes)


def load_int8(
    setup: Setup, folder: str, prefix_cache_gib: float | None, slot_layout: SlotLayout | None = None
) -> LanguageModel:
    """Start the causal language model in `folder` on the int8 kernels."""
    from omni_serve.generation.int8.runner import Int8Runner, Int8SlotRunner
    from omni_serve.kernels.llama import causal_lm

    checkpoint = causal_lm.CausalLMCheckpoint.read(folder)
    if setup.stage.dtype == "auto" and checkpoint.num_weights > causal_lm.MAX_AUTO_WEIGHTS:
        raise UnsupportedModel(
            "it is large. With dtype: int8 it would be faster, and a little less exact"
        )
    if slot_layout is None:
        runner = Int8Runner(checkpoint.load(setup.threads))
    else:
        runner = Int8SlotRunner(checkpoint, slot_layout, setup.threads)
    return LanguageModel(start_loop(setup, runner, prefix_cache_gib), eos_token_ids(folder))


def run_on_torch(
    setup: Setup, model: "PreTrainedModel", args: TalkerArgs, prefix_cache_gib: float | None
) -> LanguageModel:
    """Start a transformers causal language model that is already loaded."""
    from omni_serve.generation.torch.runner import runner_for, sizing

    runner = runner_for(model, sizing(setup, args.cache_share))
    runner.use_graphs(setup.stage, args.graphs)
    loop = start_loop(setup, runner, prefix_cache_gib)
    return LanguageModel(loop, as_ids(model.generation_config.eos_token_id))


def load_vllm(
    setup: Setup, folder: str, args: VllmArgs, slot_layout: SlotLayout | None = None
) -> LanguageModel:
    """Start the causal language model in `folder` on vLLM."""
    from omni_serve.generation.vllm.backend import VllmBackend

    stage = setup.stage.model_copy(update={"model": folder})
    arguments = {}
    if slot_layout is not None:
        own_processors = (args.model_extra or {}).get("logits_processors") or []
        arguments["logits_processors"] = [*own_processors, _SLOT_LOGITS_PROCESSOR]
    backend = VllmBackend(replace(setup, stage=stage), args, **arguments)
    return LanguageModel(backend, eos_token_ids(folder))


def warn_of_unused_args(backend: Backend, args: CacheArgs) -> None:
    """Say which `engine_args` are set in vain, because the chosen runner lacks what they set."""
    has_prefix_cache = isinstance(backend, Loop) and backend.prefix_cache is not None
    if isinstance(args, PrefixCacheArgs) and args.prefix_cache_gib and not has_prefix_cache:
        log.warning("prefix_cache_gib has no effect: only int8 and a packed torch model use it")
    if isinstance(backend, Loop) and backend.runner.pool is not None:
        return
    if args.cache_share:
        log.warning("cache_share has no effect: only a packed torch model has a pool of slots")
    if isinstance(args, GraphArgs) and args.graphs is True:
        log.warning("graphs has no effect: only a packed torch model runs as graphs")


def runs_on_cpu(stage: Stage) -> bool:
    """torch takes seconds to import, so it is asked only where it might find a GPU."""
    has_driver = any(Path(driver).exists() for driver in _GPU_DRIVERS) or shutil.which("nvidia-smi")
    if stage.devices == "cpu" or (stage.devices == "auto" and not has_driver):
        return True
    from omni_serve.generation.torch.placement import Placement

    return Placement.of(stage).devices[0].type == "cpu"

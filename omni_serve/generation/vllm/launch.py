"""Starts vLLM's AsyncLLM from a stage's settings."""

import contextlib
import dataclasses
import difflib
import importlib.util
import logging
import os
import sys
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import psutil
from pydantic import ConfigDict, Field, model_validator

from omni_serve.config.schema import Count, Section, Stage
from omni_serve.errors import ConfigError
from omni_serve.loading import hub

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

log = logging.getLogger("omni_serve")

_RESERVED_ARGUMENTS = {
    "model": "set the stage's model",
    "dtype": "set the stage's dtype",
    "max_num_seqs": "set the stage's max_batch_size",
    "max_num_batched_tokens": "set the stage's max_batch_tokens",
    "structured_outputs_config": "omni-serve writes the grammars, for the guidance backend",
    "reasoning_parser": "omni-serve separates the reasoning itself",
    "skip_tokenizer_init": "JSON schemas and tools need the tokenizer",
    # That cache takes for granted that whatever was prepared is then sent to the model.
    "mm_processor_cache_gb": "a request cancelled at the wrong moment would corrupt that cache",
}
"""The arguments of vLLM that `engine_args` may not set, each with the reason or the alternative."""


class VllmArgs(Section):
    """The `engine_args` of a vLLM stage. Keys that are not listed here go to AsyncEngineArgs."""

    model_config = ConfigDict(extra="allow")

    video_fps: float = Field(
        default=2.0, gt=0, description="How many frames the model sees of each second of a video."
    )
    max_video_frames: Count = Field(
        default=256, description="A video with more frames than this, at `video_fps`, is refused."
    )

    @model_validator(mode="after")
    def _refuse_reserved_arguments(self) -> Self:
        for key in self.model_extra or {}:
            if key in _RESERVED_ARGUMENTS:
                raise ValueError(f"{key} cannot be set here: {_RESERVED_ARGUMENTS[key]}")
        return self


def require_vllm() -> None:
    """Raise ConfigError, with the command to run, if vLLM is not installed."""
    if importlib.util.find_spec("vllm") is None:
        raise ConfigError(
            f"vLLM is not installed for {sys.executable}. Install it with "
            "pip install '.[vllm]' in the clone, or set the stage's `python` to an environment "
            "that has it"
        )


def set_visible_devices(devices: str, environment: MutableMapping[str, str]) -> list[int]:
    """Narrow CUDA_VISIBLE_DEVICES to the stage's GPUs, and return their numbers.

    The numbers in `devices` count among the GPUs that were visible before the call.
    """
    if devices == "mps":
        raise ConfigError("vLLM does not run on mps. Set devices to auto, cpu or GPU numbers")
    if devices in ("auto", "cpu"):
        return []
    numbers = [int(name.strip().removeprefix("cuda:")) for name in devices.split(",")]
    numbers = list(dict.fromkeys(numbers))
    if "CUDA_VISIBLE_DEVICES" in environment:
        visible = [name for name in environment["CUDA_VISIBLE_DEVICES"].split(",") if name]
        if max(numbers) >= len(visible):
            raise ConfigError(
                f"devices names GPU {max(numbers)}, but CUDA_VISIBLE_DEVICES shows {len(visible)}"
            )
        chosen = [visible[number] for number in numbers]
    else:
        chosen = [str(number) for number in numbers]
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)
    return numbers


def start(stage: Stage, engine_args: Mapping[str, Any]) -> tuple["AsyncLLM", str]:
    """Start vLLM, and return it with the name of its first device.

    `engine_args` go to AsyncEngineArgs. Call this before torch is imported, since it sets the
    environment that torch reads.
    """
    if stage.model is None:
        raise ConfigError("vLLM needs a model: set `model`, or pass --model")
    require_vllm()
    gpus = set_visible_devices(stage.devices, os.environ)
    _set_environment(stage, engine_args)

    from vllm import AsyncEngineArgs
    from vllm.config import StructuredOutputsConfig
    from vllm.v1.engine.async_llm import AsyncLLM

    device = _first_device(stage.devices, gpus)
    _refuse_unknown_arguments(engine_args)
    options = {"disable_log_stats": True, "scheduling_policy": "priority", **engine_args}
    if gpus and not any(key.endswith("_parallel_size") for key in engine_args):
        options["tensor_parallel_size"] = len(gpus)
    model, revision = hub.split(stage.model)
    if revision:
        options["revision"] = revision
        options["tokenizer_revision"] = revision
    try:
        arguments = AsyncEngineArgs(
            model=os.path.expanduser(model),
            dtype=stage.dtype,
            max_num_seqs=stage.max_batch_size,
            max_num_batched_tokens=stage.max_batch_tokens,
            structured_outputs_config=StructuredOutputsConfig(backend="guidance"),
            mm_processor_cache_gb=0,
            **options,
        )
        llm = AsyncLLM.from_engine_args(arguments)
    except Exception as error:
        cause = " ".join(str(error).split())[:600]
        raise ConfigError(
            f"vLLM cannot start {stage.model}: {type(error).__name__}: {cause}"
        ) from error
    _unlink_shared_memory()
    return llm, device


def _first_device(devices: str, gpus: list[int]) -> str:
    """Return the name of vLLM's first device, if this build of vLLM can run on `devices`."""
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        if gpus:
            raise ConfigError(f"devices is {devices}, but this vLLM is built for the CPU")
        return "cpu"
    if devices == "cpu":
        raise ConfigError("devices is cpu, but this vLLM is built for GPUs")
    if gpus:
        return f"cuda:{gpus[0]}"
    return "cuda:0"


def _refuse_unknown_arguments(engine_args: Mapping[str, Any]) -> None:
    from vllm import AsyncEngineArgs

    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    for key in engine_args:
        if key in known:
            continue
        message = f"engine_args.{key}: vLLM has no such argument"
        similar = difflib.get_close_matches(key, known, n=1)
        if similar:
            message += f". Did you mean {similar[0]}?"
        raise ConfigError(message)


def _unlink_shared_memory() -> None:
    """Remove the names of vLLM's shared-memory queues, so that they go with their last user.

    A stage ends by being killed, which would otherwise leave up to 240 MB behind for good. All of
    vLLM's processes have opened the queues by now.
    """
    if sys.platform != "linux":
        return
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            for mapped in child.memory_maps():
                if mapped.path.startswith("/dev/shm/psm_"):
                    Path(mapped.path).unlink(missing_ok=True)


def _set_environment(stage: Stage, engine_args: Mapping[str, Any]) -> None:
    """Set vLLM's environment variables, except those that the user has set."""
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": "WARNING",
        # A forked child would inherit the stage's socket, and the locks of its threads.
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    if log.isEnabledFor(logging.INFO):
        defaults["VLLM_LOGGING_LEVEL"] = "INFO"
    uses_ray = engine_args.get("distributed_executor_backend") == "ray"
    if not uses_ray and engine_args.get("nnodes", 1) == 1:
        defaults["VLLM_HOST_IP"] = "127.0.0.1"
    if stage.threads:
        # If the CPU build binds its threads to cores, it also chooses their number.
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    for name, value in defaults.items():
        os.environ.setdefault(name, value)

"""Turns a stage's settings into a running AsyncLLM."""

import contextlib
import difflib
import importlib.util
import logging
import os
import sys
from collections.abc import Mapping, MutableMapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import psutil
from pydantic import ConfigDict, model_validator

from omni_serve.config.schema import Count, Seconds, Section, Stage
from omni_serve.errors import ConfigError
from omni_serve.loading import hub

log = logging.getLogger("omni_serve")

_TAKEN = {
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


class VllmArgs(Section):
    """Every other key goes to vLLM's AsyncEngineArgs."""

    model_config = ConfigDict(extra="allow")

    video_fps: Seconds = 2.0
    max_video_frames: Count = 256

    @model_validator(mode="after")
    def _refuse_taken(self) -> "VllmArgs":
        for key in _TAKEN.keys() & (self.model_extra or {}).keys():
            raise ValueError(f"{key} cannot be set here: {_TAKEN[key]}")
        return self


def require_vllm() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise ConfigError(
            f"vLLM is not installed for {sys.executable}. Install it with "
            "pip install '.[vllm]' in the clone, or set the stage's `python` to an environment "
            "that has it"
        )


def show_devices(devices: str, environment: MutableMapping[str, str]) -> list[int]:
    """Hide all other GPUs, and return those named. Numbers count among those visible."""
    if devices == "mps":
        raise ConfigError("vLLM does not run on mps. Set devices to auto, cpu or GPU numbers")
    if devices in ("auto", "cpu"):
        return []
    names = (name.strip().removeprefix("cuda:") for name in devices.split(","))
    numbers = list(dict.fromkeys(map(int, names)))
    chosen = list(map(str, numbers))
    if (given := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        visible = given.split(",") if given else []
        if max(numbers) >= len(visible):
            raise ConfigError(
                f"devices names GPU {max(numbers)}, but CUDA_VISIBLE_DEVICES shows {len(visible)}"
            )
        chosen = [visible[number] for number in numbers]
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)
    return numbers


def start(stage: Stage, given: Mapping[str, Any]) -> tuple[Any, str]:
    """vLLM and its first device. `given` goes to AsyncEngineArgs. Call it before torch loads."""
    if stage.model is None:
        raise ConfigError("vLLM needs a model: set `model`, or pass --model")
    require_vllm()
    gpus = show_devices(stage.devices, os.environ)
    _set_environment(stage, given)

    from vllm import AsyncEngineArgs
    from vllm.config import StructuredOutputsConfig
    from vllm.platforms import current_platform
    from vllm.v1.engine.async_llm import AsyncLLM

    if stage.devices != "auto" and current_platform.is_cpu() != (stage.devices == "cpu"):
        build = "the CPU" if current_platform.is_cpu() else "GPUs"
        raise ConfigError(f"devices is {stage.devices}, but this vLLM is built for {build}")
    known = [field.name for field in fields(AsyncEngineArgs)]
    for key in given.keys() - known:
        close = difflib.get_close_matches(key, known, 1)
        hint = f". Did you mean {close[0]}?" if close else ""
        raise ConfigError(f"engine_args.{key}: vLLM has no such argument{hint}")
    options = {"disable_log_stats": True, "scheduling_policy": "priority", **given}
    if gpus and not any(key.endswith("_parallel_size") for key in given):
        options["tensor_parallel_size"] = len(gpus)
    model, revision = hub.split(stage.model)
    if revision:
        options |= {"revision": revision, "tokenizer_revision": revision}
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
    return llm, "cpu" if current_platform.is_cpu() else f"cuda:{gpus[0] if gpus else 0}"


def _unlink_shared_memory() -> None:
    """A stage ends by being killed, which would leave vLLM's queues, of up to 240 MB, for good.

    Its processes have all opened them by now, and memory without a name goes with its last user.
    """
    if sys.platform != "linux":
        return
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            for mapped in child.memory_maps():
                if mapped.path.startswith("/dev/shm/psm_"):
                    Path(mapped.path).unlink(missing_ok=True)


def _set_environment(stage: Stage, given: Mapping[str, Any]) -> None:
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": "INFO" if log.isEnabledFor(logging.INFO) else "WARNING",
        # A forked child would inherit the stage's socket, and the locks of its threads.
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    if given.get("distributed_executor_backend") != "ray" and given.get("nnodes", 1) == 1:
        defaults["VLLM_HOST_IP"] = "127.0.0.1"
    if stage.threads:
        # Left to bind its threads, the CPU build would choose their number too.
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    for name, value in defaults.items():
        os.environ.setdefault(name, value)

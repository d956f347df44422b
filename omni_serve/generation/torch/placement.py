"""Where a torch model runs, and in what precision."""

import logging
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import psutil
import torch

from omni_serve.config.schema import Stage
from omni_serve.errors import ConfigError
from omni_serve.generation.torch.gpus import why_unusable
from omni_serve.loading.cgroups import usable_memory

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger("omni_serve")

_WEIGHTS_SHARE = 0.85


@dataclass(frozen=True)
class Placement:
    """A stage's `devices` and `dtype`, with `auto` resolved."""

    devices: tuple[torch.device, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, stage: Stage, float16_is_safe: bool = False) -> "Placement":
        """`auto` is float16 only for a model that is known not to overflow in it."""
        devices = _devices(stage.devices)
        if stage.dtype == "auto":
            return cls(devices, _fastest_dtype(devices[0], float16_is_safe))
        return cls(devices, getattr(torch, stage.dtype))

    def enter(self) -> None:
        """Set the process up for these devices."""
        if self.devices[0].type == "cuda":
            # Streams, graphs and libraries' workspaces go to the current device.
            torch.cuda.set_device(self.devices[0])
            # cuDNN plans its attention anew for each length, and a cache's changes at every step.
            torch.backends.cuda.enable_cudnn_sdp(False)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def total_memory(self) -> int:
        """The bytes of all the devices together, whoever uses them now."""
        if self.devices[0].type == "cuda":
            return sum(torch.cuda.mem_get_info(device)[1] for device in self.devices)
        return usable_memory() + psutil.swap_memory().total

    def room_for_weights(self) -> float:
        """The bytes of weights that leave enough memory to serve with, for advice."""
        return _WEIGHTS_SHARE * self.total_memory()

    def refuse_if_too_large(self, what: str, num_weights: int, advice: str) -> None:
        """Raise ConfigError if so many weights cannot fit. Call it before they are downloaded."""
        memory = self.total_memory()
        needed = num_weights * self.dtype.itemsize
        if needed < memory:
            return
        if self.dtype == torch.float32 and needed / 2 < memory:
            advice = f"They would fit with dtype: bfloat16 or float16. {advice}"
        devices = " and ".join(map(str, self.devices))
        raise ConfigError(
            f"the weights of {what} take {needed / 2**30:.1f} GiB in {self.dtype_name}, and the "
            f"memory of {devices} is {memory / 2**30:.1f} GiB. {advice}"
        )

    def load(
        self, model_class: "type[PreTrainedModel]", folder: str, **options: object
    ) -> "PreTrainedModel":
        """Load a checkpoint straight onto the devices. Several share the layers evenly."""
        # transformers takes seconds to import, and some engines use nothing else of it.
        from transformers.utils.logging import disable_progress_bar

        self.enter()
        if len(self.devices) == 1:
            options["device_map"] = {"": self.devices[0]}
        else:
            free = {device.index: torch.cuda.mem_get_info(device)[0] for device in self.devices}
            options.update(device_map="balanced", max_memory=free)
        # Several stages load at once, and their bars would overwrite each other.
        disable_progress_bar()
        # With its kernels, transformers would fetch code from the hub and run it.
        model, report = model_class.from_pretrained(
            folder, dtype=self.dtype, output_loading_info=True, use_kernels=False, **options
        )
        missing = sorted(report["missing_keys"])
        if missing:
            # transformers would fill them with random numbers.
            raise ConfigError(
                f"{folder} lacks {len(missing)} weights of {type(model).__name__}, "
                f"such as {missing[0]}"
            )
        return model.requires_grad_(False)


def use_threads(threads: int) -> None:
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)


def _devices(names: str) -> tuple[torch.device, ...]:
    if names == "auto":
        names = _default_device()
    if names == "mps" and not torch.mps.is_available():
        raise ConfigError("devices is mps, which torch cannot use here. Set devices to cpu or auto")
    if names in ("cpu", "mps"):
        return (torch.device(names),)
    numbers = [int(name.strip().removeprefix("cuda:")) for name in names.split(",")]
    for number in numbers:
        cause = why_unusable(number)
        if cause:
            raise ConfigError(f"devices names GPU {number}, but {cause}")
    if max(numbers) >= torch.cuda.device_count():
        raise ConfigError(
            f"devices names GPU {max(numbers)}, but torch sees {torch.cuda.device_count()} GPUs. "
            "Set devices to auto, cpu, or GPUs that exist"
        )
    return tuple(torch.device("cuda", number) for number in dict.fromkeys(numbers))


def _default_device() -> str:
    cause = why_unusable(0)
    if cause:
        _warn_once(f"a stage with devices: auto runs on the CPU, because {cause}")
    elif torch.cuda.is_available():
        return "0"
    return "cpu"


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _fastest_dtype(device: torch.device, float16_is_safe: bool) -> torch.dtype:
    # Cards before Ampere have no bfloat16, and most models that were trained in it exceed float16.
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        return torch.float16 if float16_is_safe else torch.float32
    if device.type in ("cuda", "mps"):
        return torch.bfloat16
    # Without instructions for it, bfloat16 is several times slower than float32.
    capabilities = torch.cpu.get_capabilities()
    if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"):
        return torch.bfloat16
    return torch.float32

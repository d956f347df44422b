"""Where a torch model runs, and in what precision."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from omni_serve.config.schema import Stage
from omni_serve.errors import ConfigError


@dataclass(frozen=True)
class Placement:
    """A stage's `devices` and `dtype`, with `auto` resolved."""

    devices: tuple[torch.device, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, stage: Stage) -> "Placement":
        devices = _devices(stage.devices)
        if stage.dtype == "auto":
            return cls(devices, _fastest_dtype(devices[0]))
        return cls(devices, getattr(torch, stage.dtype))

    def enter(self) -> None:
        """Set the process up for these devices."""
        if self.devices[0].type == "cuda":
            # Streams, graphs and libraries' workspaces go to the current device.
            torch.cuda.set_device(self.devices[0])
            # cuDNN plans its attention anew for each length, and a cache's changes at every step.
            torch.backends.cuda.enable_cudnn_sdp(False)

    def load(
        self, model_class: type[PreTrainedModel], folder: str, **options: object
    ) -> PreTrainedModel:
        """Load a checkpoint straight onto the devices. Several share the layers evenly."""
        self.enter()
        if len(self.devices) == 1:
            options["device_map"] = {"": self.devices[0]}
        else:
            free = {device.index: torch.cuda.mem_get_info(device)[0] for device in self.devices}
            options.update(device_map="balanced", max_memory=free)
        # Several stages load at once, and their bars would overwrite each other.
        disable_progress_bar()
        model, report = model_class.from_pretrained(
            folder, dtype=self.dtype, output_loading_info=True, **options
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
        names = "0" if torch.cuda.is_available() else "cpu"
    if names == "mps" and not torch.mps.is_available():
        raise ConfigError("devices is mps, which torch cannot use here. Set devices to cpu or auto")
    if names in ("cpu", "mps"):
        return (torch.device(names),)
    numbers = [int(name.strip().removeprefix("cuda:")) for name in names.split(",")]
    if max(numbers) >= torch.cuda.device_count():
        raise ConfigError(
            f"devices names GPU {max(numbers)}, but torch sees {torch.cuda.device_count()} GPUs. "
            "Set devices to auto, cpu, or GPUs that exist"
        )
    return tuple(torch.device("cuda", number) for number in dict.fromkeys(numbers))


def _fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        return torch.float16
    if device.type in ("cuda", "mps"):
        return torch.bfloat16
    # Without instructions for it, bfloat16 is several times slower than float32.
    capabilities = torch.cpu.get_capabilities()
    if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"):
        return torch.bfloat16
    return torch.float32

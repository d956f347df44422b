"""Tells a request's own error from one that has broken the GPU for every request."""

import sys


def device_fault() -> RuntimeError | None:
    """After an illegal access or a failed assert, every CUDA call fails until the process ends."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    try:
        for device in range(torch.cuda.device_count()):
            if torch.cuda.memory_reserved(device):  # asking any other would open a context on it
                torch.cuda.synchronize(device)
    except RuntimeError as fault:
        return fault
    return None

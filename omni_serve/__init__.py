"""omni-serve: a server for models that speak."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omni_serve import text
    from omni_serve.client.api import AsyncOmni
    from omni_serve.client.blocking import Omni
    from omni_serve.generation.token_engine import TokenEngine

__all__ = ["AsyncOmni", "Omni", "TokenEngine", "text"]

_MODULES = {
    "AsyncOmni": "client.api",
    "Omni": "client.blocking",
    "TokenEngine": "generation.token_engine",
}

# ONNX Runtime reads this as it is imported, by us or by Piper; its own switch would come too late.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> Any:
    """Every stage imports this package, and none should pay for the front's imports."""
    if name == "text":
        return importlib.import_module("omni_serve.text")
    if module := _MODULES.get(name):
        return getattr(importlib.import_module(f"omni_serve.{module}"), name)
    raise AttributeError(f"module 'omni_serve' has no attribute {name!r}")

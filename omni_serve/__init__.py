"""omni-serve: a server for models that speak."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omni_serve import text
    from omni_serve.api import AsyncOmni, Omni

__all__ = ["AsyncOmni", "Omni", "text"]


def __getattr__(name: str) -> Any:
    """Every stage imports this package, and none should pay for the front's imports."""
    if name == "text":
        return importlib.import_module("omni_serve.text")
    if name in __all__:
        return getattr(importlib.import_module("omni_serve.api"), name)
    raise AttributeError(f"module 'omni_serve' has no attribute {name!r}")

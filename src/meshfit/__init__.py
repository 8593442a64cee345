"""Fit a language model to the hardware you have.

The names in `__all__` are the Python API. Everything else is private.
"""

from typing import TYPE_CHECKING, Any

from meshfit.errors import MeshfitError

if TYPE_CHECKING:
    from meshfit.api import describe_model, plan_training
    from meshfit.serving_api import plan_serving

__all__ = ["MeshfitError", "describe_model", "plan_serving", "plan_training"]


def __getattr__(name: str) -> Any:
    """Imports the library only when it is used, so that `meshfit --help` is quick."""
    if name not in __all__:
        raise AttributeError(f"module 'meshfit' has no attribute {name!r}")
    import importlib

    module = "meshfit.serving_api" if name == "plan_serving" else "meshfit.api"
    return getattr(importlib.import_module(module), name)


def __dir__() -> list[str]:
    return list(__all__)

"""A thin client on the OpenAI SDK. It needs no PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from merge3d_client.client import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]


def __getattr__(name: str) -> Any:
    """The SDK is imported on first use, since `merge3d ask` does without it."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module("merge3d_client.client"), name)

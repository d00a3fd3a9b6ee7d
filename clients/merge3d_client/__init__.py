"""A thin client on the OpenAI SDK. It needs no PyTorch."""

from merge3d_client.client import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]

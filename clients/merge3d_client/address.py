"""Where the server is, and its key."""

import os
from typing import Any

DEFAULT_URL = "http://127.0.0.1:8000"


def server_url(url: str | None = None) -> str:
    return url or os.environ.get("MERGE3D_URL") or DEFAULT_URL


def connection(url: str | None, api_key: str | None) -> dict[str, Any]:
    # The key is always given, so that the SDK never sends OPENAI_API_KEY to this server.
    key = api_key or os.environ.get("MERGE3D_API_KEY") or "none"
    return {"base_url": server_url(url).rstrip("/").removesuffix("/v1") + "/v1", "api_key": key}

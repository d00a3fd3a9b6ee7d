"""Who may send a request: its key, its page's origin, and the name that it calls the server by."""

import ipaddress
import re
import secrets
import socket
from contextlib import suppress
from pathlib import Path

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from merge3d_server.api.errors import explain

PLAYGROUND = Path(__file__).with_name("playground")
OPEN_PATHS = {
    *("/health", "/", *(f"/{file.name}" for file in PLAYGROUND.iterdir())),
    *("/docs", "/openapi.json", "/static/swagger-ui-bundle.js", "/static/swagger-ui.css"),
}


def route_path(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", ""))


class AccessCheck:
    def __init__(self, app: ASGIApp, keys: list[str], origins: list[str], hosts: list[str]) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]
        self._origins = set(origins)
        own = socket.gethostname()
        self._hosts = set(map(_host_name, [*hosts, own, f"{own}.local", "host.docker.internal"]))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if "/v1/scenes/" in scope["path"]:  # routed while quoted, since a name may hold a slash
            scope["path"] = scope["raw_path"].decode(errors="replace")
        headers, path = Headers(scope=scope), route_path(scope)
        try:
            if not self._keys and path != "/health":
                self._check_host(headers.get("host", ""))
            if path not in OPEN_PATHS:
                self._check_key(headers)
                self._check_origin(headers)
        except HTTPException as error:
            return await explain(error)(scope, receive, send)
        await self._app(scope, receive, send)

    def _check_host(self, header: str) -> None:
        """A page can point its own domain at this machine, and then counts as the same origin.

        It cannot do that with an address, with localhost, or with a name that has no dot.
        """
        name = _host_name(header)
        with suppress(ValueError):
            ipaddress.ip_address(name)
            return
        if "." in name and not name.endswith(".localhost") and not {name, "*"} & self._hosts:
            raise HTTPException(
                403,
                f"a server with no key does not answer to the host {name!r:.80}: "
                "name it in --allowed-hosts, or set --api-key",
            )

    def _check_key(self, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = [secrets.compare_digest(given.encode("latin-1"), key) for key in self._keys]
        if self._keys and not (scheme.lower() == "bearer" and any(matches)):
            raise HTTPException(401, "missing or wrong API key")

    def _check_origin(self, headers: Headers) -> None:
        """A browser sends forms and fetches pictures for any page, without asking first."""
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if origin is None:
            foreign = site == "cross-site" and headers.get("sec-fetch-dest") != "document"
        else:
            foreign = site != "same-origin" and origin.partition("://")[2] != headers.get("host")
        if foreign and not {"*", origin} & self._origins:
            raise HTTPException(403, "the request is from a page that --allowed-origins leaves out")


def _host_name(host: str) -> str:
    """In lower case, without its port and final dot."""
    return re.sub(r"\.?(:\d*)?$", "", host.lower(), count=1).removeprefix("[").removesuffix("]")

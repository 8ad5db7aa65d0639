"""Who may use the server: where it listens, its key, and the names that it answers to."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Sequence

from fastapi import HTTPException, Request

from packlight.errors import PacklightError, require

_HOST_AND_PORT = re.compile(r"(?:\[([\da-f:.]+)\]|([\w.-]+))(?::(\d+))?", re.ASCII)


class Access:
    """The arguments are the flags of `packlight serve`. Settings that would expose the pack are refused."""

    def __init__(self, host: str, key: str | None, no_key: bool, allowed_hosts: Sequence[str]) -> None:
        require(
            key is None or (key and key.isascii() and key.isprintable() and key == key.strip()),
            "an API key is printable ASCII, neither empty nor with spaces around it.",
        )
        require(not (key and no_key), "--no-api-key conflicts with --api-key and with PACKLIGHT_API_KEY.")
        self._host, self._key, self._names = host.lower(), key, {name.lower() for name in allowed_hosts}
        for name in allowed_hosts:
            require(
                re.fullmatch(r"[\w.-]+", name, re.ASCII) or _ip_address(name),
                f"--allow-host takes a name such as example.org, with no scheme or port, not {name!r}.",
            )
        try:
            self.address = ipaddress.ip_address(host if ":" in host else socket.gethostbyname(host))
        except (OSError, ValueError):
            raise PacklightError(f"cannot listen on {host!r}: it is no address or known name.") from None
        require(
            self.address.is_loopback or key or no_key,
            f"whoever can reach {self.address} could use this pack. Set a key with --api-key or "
            "PACKLIGHT_API_KEY, or give --no-api-key to serve without one.",
        )

    async def check_key(self, request: Request) -> None:
        given = request.headers.get("x-api-key", "")
        if self._key and not secrets.compare_digest(given.encode(), self._key.encode()):
            raise HTTPException(401, "Send the server's API key in the header X-API-Key.")

    async def check_site(self, request: Request) -> None:
        """Refuse other sites' pages: their `Origin`, and their `Host` if they point their own name here."""
        if self._key and not self._names:  # Those pages lack the key, so any name or proxy is safe.
            return
        host = request.headers.get("host", "localhost")  # A client that sends none is no browser.
        name, port = _split(host)
        # Through a forwarded port, clients use addresses that the server cannot know.
        by_address = _ip_address(name) and not self.address.is_loopback
        if not (name and (_is_local(name) or by_address or name == self._host or name in self._names)):
            raise HTTPException(403, f"The host {host!r} is not allowed. Add its name with --allow-host.")
        if (origin := request.headers.get("origin")) is not None:
            site, site_port = _split(origin.partition("://")[2])
            if not (site in self._names or (site_port == port and (site == name or _is_local(site)))):
                cause = f"The origin {origin!r} is not allowed. Add its name with --allow-host."
                raise HTTPException(403, cause)


def _split(host: str) -> tuple[str, str | None]:
    """Return the name and the port of a `Host` header. The name of a malformed one is empty."""
    found = _HOST_AND_PORT.fullmatch(host.lower())
    return (found[1] or found[2], found[3]) if found else ("", None)


def _ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_local(name: str) -> bool:
    address = _ip_address(name)
    return address.is_loopback if address else name == "localhost"

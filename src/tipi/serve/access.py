"""Where the server listens, and whom it answers."""

import re
import socket
from contextlib import suppress
from hmac import compare_digest
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from tipi.common.errors import TipiError
from tipi.serve.limits import Refusal

TOKEN = "TIPI_TOKEN"


def listen(host: str, port: int, token: str | None) -> socket.socket:
    if token and not re.fullmatch(r"[!-~]+", token):
        raise TipiError(f"{TOKEN} cannot be sent in a header; use ASCII, without spaces")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (token or _is_loopback(str(address[0]))):
            raise TipiError(f"other machines can reach --host {host}; set {TOKEN} to a secret")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise TipiError(
            f"cannot listen on {host} port {port} ({error}); choose another --host or --port"
        ) from error
    # asyncio sets this only on sockets of its own. Without it each answer waits for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def check_caller(headers: Headers, token: str | None) -> None:
    if token:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not compare_digest(given.encode(), token.encode()):
            raise Refusal(401, "the token is missing or wrong; send `Authorization: Bearer TOKEN`")
    # Any web page can post to loopback, which shows in Origin. It can also read from it, by
    # pointing its own name there, which shows in Host.
    elif "origin" in headers:
        raise Refusal(403, "requests from web pages are refused; call the server from a program")
    elif not _names_this_machine(headers.get("host", "")):
        raise Refusal(403, f"the Host header is not local; call localhost, or set {TOKEN}")


def _names_this_machine(authority: str) -> bool:
    with suppress(ValueError):
        host = urlsplit(f"//{authority}").hostname or ""
        return host == "localhost" or _is_loopback(host)
    return False


def _is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback

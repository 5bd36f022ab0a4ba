"""Where a request comes from."""

from __future__ import annotations

from ipaddress import IPv4Address, IPv6Address, ip_address

from flask import Request

from .fingerprint import host_name

_FORWARDING = ("HTTP_X_FORWARDED", "HTTP_FORWARDED", "HTTP_X_REAL_IP", "HTTP_VIA", "HTTP_CF_CONNECTING_IP")


def client_address(request: Request) -> str | None:
    """The nearest public address, or else the farthest. Behind a proxy, the peer's own is the same for everyone."""
    if not dict.__contains__(request.environ, "HTTP_X_FORWARDED_FOR"):
        return request.remote_addr
    hops = [hop for hop in map(_parsed, [*request.access_route[-20:], request.remote_addr]) if hop]
    return str(next((hop for hop in reversed(hops) if hop.is_global), hops[0])) if hops else None


def is_local(request: Request) -> bool:
    """Whether it was made on this machine, straight to localhost."""
    host = host_name(request.host).strip("[]")
    return (
        _is_loopback(request.remote_addr)
        and (host.rpartition(".")[2] == "localhost" or _is_loopback(host))
        and not any(name.startswith(_FORWARDING) for name in request.environ)
    )


def _is_loopback(text: str | None) -> bool:
    address = _parsed(text)
    return address is not None and address.is_loopback


def _parsed(text: str | None) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text or "")
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address

"""Where a request comes from."""

from __future__ import annotations

from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any

from flask import Request

from .fingerprint import host_name

_MAX_HOPS = 20
_FROM_A_CDN = ("HTTP_CF_CONNECTING_IP", "HTTP_TRUE_CLIENT_IP", "HTTP_FASTLY_CLIENT_IP")
_FORWARDING = ("HTTP_X_FORWARDED", "HTTP_FORWARDED", "HTTP_X_REAL_IP", "HTTP_VIA", "HTTP_CF_CONNECTING_IP")


def client_address(environ: dict[str, Any]) -> object:
    """What stays the same for one visitor across a CDN's edges, and differs between two who share an edge.

    That is the start of the chain of addresses, as far as the first public one. A client can write anything there, but
    it can't take its own address out of the chain, so the number of public addresses counts too.
    """
    forwarded = environ.get("HTTP_X_FORWARDED_FOR") or environ.get("HTTP_X_REAL_IP") or environ.get("HTTP_FORWARDED")
    # A proxy behind a CDN may put the edge in the place of the whole chain. The CDN's own header still has the visitor.
    visitor = next((environ[name] for name in _FROM_A_CDN if name in environ), "")
    if not (forwarded or visitor):
        return environ.get("REMOTE_ADDR")
    return _start_of_chain(visitor, forwarded or "", environ.get("REMOTE_ADDR") or "")


@lru_cache(16)  # A form's request asks several times, and parsing an address is slow.
def _start_of_chain(visitor: str, forwarded: str, peer: str) -> str:
    hops = [hop for hop in map(_hop_in, [*forwarded.rsplit(",", _MAX_HOPS), peer]) if hop]
    if visitor and (first := _hop_in(visitor)) and first not in hops:
        hops.insert(0, first)
    public = [hop for hop in hops if hop.is_global]
    start = hops[: hops.index(public[0]) + 1] if public else hops[:1]
    return " ".join(map(str, start)) + "," * (len(public) - 1)


def _hop_in(text: str) -> IPv4Address | IPv6Address | None:
    """Azure adds a port, and the Forwarded header has ``for="[address]:port";proto=https``."""
    text = text.lower().rpartition("for=")[2].partition(";")[0].strip(' "')
    return parse_address(text) or parse_address(host_name(text[:64]).strip("[]"))


def is_local(request: Request) -> bool:
    """Whether it was made on this machine, straight to localhost."""
    host = host_name(request.host).strip("[]")
    return (
        _is_loopback(request.remote_addr)
        and (host.rpartition(".")[2] == "localhost" or _is_loopback(host))
        and not any(name.startswith(_FORWARDING) for name in dict.keys(request.environ))
    )


def _is_loopback(text: str | None) -> bool:
    address = parse_address(text)
    return address is not None and address.is_loopback


def parse_address(text: str | None) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text or "")
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address

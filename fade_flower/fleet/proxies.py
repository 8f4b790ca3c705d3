"""Keeping Flower's traffic on loopback away from a proxy, which downloads still use.

Flower talks through httpx, which takes its proxies from the environment and exempts no address.
"""

import ipaddress
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from urllib.request import getproxies, proxy_bypass

LOOPBACK = ("localhost", "127.0.0.1", "::1")


def proxy_variables(environment: Mapping[str, str], *also: str) -> dict[str, str]:
    """Return what to set so that loopback, and `also` these hosts, are reached directly."""
    # As in Python and curl, the lower-case name counts if both are set.
    given = environment.get("no_proxy") or environment.get("NO_PROXY", "")
    # httpx fails on an IPv6 address in brackets, and on a range of them.
    hosts = [host.strip("[]") for host in given.replace(",", " ").split()]
    hosts = [host for host in hosts if host.count(":") < 2 or "/" not in host]
    exempt = "*" if "*" in hosts else ",".join(dict.fromkeys([*hosts, *LOOPBACK, *also]))
    # It also fails on GNOME's spelling of a SOCKS proxy, even for an exempt host.
    respelt = {
        name: value.replace("socks://", "socks5://", 1)
        for name, value in environment.items()
        if name.lower().endswith("_proxy") and value.startswith("socks://")
    }
    return {"no_proxy": exempt, "NO_PROXY": exempt, **respelt}


def exempt_loopback(server: str = "") -> None:
    """Keep loopback from any proxy, in this process and its children.

    `server` may be another name for loopback.
    """
    also = [server] if server and is_proxied(server) and _is_loopback(server) else []
    os.environ.update(proxy_variables(os.environ, *also))


def is_proxied(server: str) -> bool:
    """Return whether a call to the server over TLS goes to a proxy."""
    return bool(getproxies().keys() & {"https", "all"}) and not proxy_bypass(server)


def _is_loopback(host: str) -> bool:
    with suppress(OSError):
        found = socket.getaddrinfo(host, None)
        return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
    return False

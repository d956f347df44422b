"""Announces the port by mDNS, so that Home Assistant offers to add it."""

import contextlib
import socket
from collections.abc import AsyncIterator
from ipaddress import ip_address

import ifaddr
from zeroconf.asyncio import AsyncServiceInfo, AsyncZeroconf

from omni_serve.errors import ConfigError
from omni_serve.server.wyoming.info import NAME

_KIND = "_wyoming._tcp.local."


def addresses_of(host: str) -> list[str]:
    """Those at which other machines reach a port that is bound to `host`."""
    bound = ip_address(host)
    found = [bound]
    if bound.is_unspecified:
        own = (address.ip for adapter in ifaddr.get_adapters() for address in adapter.ips)
        found = [ip_address(ip) for ip in own if isinstance(ip, str)]  # IPv4
    if not (outward := [str(address) for address in found if not address.is_loopback]):
        raise ConfigError("--wyoming-discovery needs a --host that other machines can reach")
    return outward


@contextlib.asynccontextmanager
async def announced(addresses: list[str], port: int) -> AsyncIterator[None]:
    """The library's own announcement cannot be taken back."""
    if not addresses:
        yield
        return
    # Home Assistant tells servers apart by this name.
    name = f"{NAME}-{socket.gethostname().partition('.')[0][:40]}-{port}"
    info = AsyncServiceInfo(
        _KIND, f"{name}.{_KIND}", port=port, parsed_addresses=addresses, server=f"{name}.local."
    )
    async with AsyncZeroconf(interfaces=addresses) as zeroconf:
        await zeroconf.async_register_service(info, allow_name_change=True)
        yield

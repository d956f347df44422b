"""Announces the Wyoming port by mDNS, so that Home Assistant offers to add it."""

import asyncio
import socket
from ipaddress import ip_address

import ifaddr
from zeroconf.asyncio import AsyncServiceInfo, AsyncZeroconf

from omni_serve.errors import ConfigError
from omni_serve.server.request_log import log
from omni_serve.server.wyoming.info import PROGRAM_NAME

_SERVICE_TYPE = "_wyoming._tcp.local."


def reachable_addresses(bound_host: str) -> list[str]:
    """Return the addresses at which other machines can reach a port bound to `bound_host`."""
    addresses = [ip_address(bound_host)]
    if addresses[0].is_unspecified:
        own = [address for adapter in ifaddr.get_adapters() for address in adapter.ips]
        addresses = [ip_address(str(address.ip)) for address in own if address.is_IPv4]
    reachable = [str(address) for address in addresses if not address.is_loopback]
    if not reachable:
        raise ConfigError(
            "--wyoming-discovery needs an address that other machines can reach, as "
            "--wyoming-host or --host"
        )
    return reachable


async def announce(addresses: list[str], port: int, until: asyncio.Event) -> None:
    """Announce the port at these addresses until the event is set. A failure is only logged."""
    try:
        await _announce(addresses, port, until)
    except Exception as error:  # zeroconf raises OSError, RuntimeError and errors of its own.
        log.warning(
            "--wyoming-discovery failed, so give Home Assistant the address and port yourself: %r",
            error,
        )


async def _announce(addresses: list[str], port: int, until: asyncio.Event) -> None:
    """The wyoming library can announce a port too, but cannot take its announcement back."""
    # Home Assistant tells servers apart by this name.
    machine = socket.gethostname().partition(".")[0][:40]
    name = f"{PROGRAM_NAME}-{machine}-{port}"
    info = AsyncServiceInfo(
        _SERVICE_TYPE,
        f"{name}.{_SERVICE_TYPE}",
        port=port,
        parsed_addresses=addresses,
        server=f"{name}.local.",
    )
    async with AsyncZeroconf(interfaces=addresses) as zeroconf:
        await zeroconf.async_register_service(info, allow_name_change=True)
        await until.wait()

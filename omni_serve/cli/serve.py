"""`omni-serve serve`: the pipeline behind OpenAI's HTTP API."""

import argparse
import asyncio
import contextlib
import ipaddress
import logging
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from omni_serve.config.schema import Pipeline
from omni_serve.errors import ConfigError

if TYPE_CHECKING:
    from omni_serve.server.wyoming.server import Wyoming

KEY_VARIABLE = "OMNI_SERVE_API_KEY"

log = logging.getLogger("omni_serve.server")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s, this machine")
    parser.add_argument("--port", type=_port, default=8000, help="default: 8000; 0 is any free one")
    parser.add_argument(
        "--wyoming-port", type=_port, metavar="PORT", help="also serve Home Assistant, with no key"
    )
    parser.add_argument(
        "--wyoming-discovery", action="store_true", help="announce that port on the local network"
    )
    parser.add_argument("--served-model-name", metavar="NAME", help="the model's name in replies")
    parser.add_argument(
        "--api-key", metavar="KEY", help=f"require this bearer token; default: ${KEY_VARIABLE}"
    )
    for flag, metavar, text in [
        ("--cors-origin", "ORIGIN", "let web pages from this origin, or '*', call the server"),
        ("--allow-media-host", "HOST[:PORT]", "fetch messages' media URLs from this host"),
    ]:
        parser.add_argument(
            flag, action="append", default=[], metavar=metavar, help=f"{text}; may be repeated"
        )
    parser.add_argument(
        "--allow-media-folder", type=Path, metavar="DIR", help="open file:// URLs in this folder"
    )
    parser.add_argument(
        "--no-head-start",
        action="store_true",
        help="in Realtime sessions, do no work on a spoken turn until it is sure to be over",
    )


def main(args: argparse.Namespace, pipeline: Pipeline) -> int:
    # The log of requests is on without -v.
    log.setLevel(min(logging.INFO, log.getEffectiveLevel()))
    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(_serve(args, pipeline))
    return 0


async def _serve(args: argparse.Namespace, pipeline: Pipeline) -> None:
    # Imported here so that the other commands start without FastAPI.
    from omni_serve.client.api import AsyncOmni
    from omni_serve.server.listen import bind, serve
    from omni_serve.server.service import Options

    key = args.api_key if args.api_key is not None else os.environ.get(KEY_VARIABLE)
    if key is not None and not key.strip():
        raise ConfigError(f"the API key is empty: give --api-key or {KEY_VARIABLE} a value")
    if args.allow_media_folder and not args.allow_media_folder.is_dir():
        raise ConfigError(f"--allow-media-folder: {args.allow_media_folder} is not a folder")
    options = Options(
        model_name=args.served_model_name,
        api_key=key and key.strip(),
        cors_origins=tuple(origin.rstrip("/") for origin in args.cors_origin),
        media_hosts=tuple(host.lower() for host in args.allow_media_host),
        media_folder=args.allow_media_folder,
        head_start=not args.no_head_start,
    )
    task, stop, serving = asyncio.current_task(), asyncio.Event(), False

    def on_signal() -> None:
        """The first one drains. A second, or one while the models load, stops at once."""
        if serving and not stop.is_set():
            stop.set()
        elif task and not task.cancelling():
            task.cancel()

    def on_hangup() -> None:
        log.warning("stopping on SIGHUP: nothing is reloaded without a restart")
        on_signal()

    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        loop.add_signal_handler(signal.SIGHUP, on_hangup)
    with bind(args.host, args.port) as listener, _wyoming(args) as wyoming:
        if key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            log.warning("anyone who can reach %s can use this server: set --api-key", args.host)
        async with AsyncOmni(pipeline, trace=args.trace) as omni:
            serving = True
            await serve(omni, options, listener, stop, wyoming)


@contextlib.contextmanager
def _wyoming(args: argparse.Namespace) -> Iterator["Wyoming | None"]:
    if args.wyoming_port is None:
        if args.wyoming_discovery:
            raise ConfigError("--wyoming-discovery needs --wyoming-port")
        yield None
        return
    if args.wyoming_port == args.port != 0:
        raise ConfigError(f"--wyoming-port and --port are both {args.port}: each needs its own")
    from omni_serve.server.listen import bind

    try:
        from omni_serve.server.wyoming.server import Wyoming
    except ModuleNotFoundError as error:
        advice = "pip install 'omni-serve[wyoming]'"
        raise ConfigError(f"--wyoming-port needs {error.name}: {advice}") from None
    with bind(args.host, args.wyoming_port, "--wyoming-port") as listener:
        if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            log.warning("anyone who can reach %s can use --wyoming-port: it has no key", args.host)
        yield Wyoming(listener, args.wyoming_discovery)


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 65535")
    return int(text)

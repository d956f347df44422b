"""`omni-serve serve`: the flags of the HTTP, WebSocket and Wyoming server."""

import argparse
import asyncio
import contextlib
import os
from pathlib import Path

from omni_serve.config.schema import Pipeline
from omni_serve.errors import ConfigError

KEY_VARIABLE = "OMNI_SERVE_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    http = parser.add_argument_group("HTTP and WebSockets")
    http.add_argument(
        "--host",
        default="127.0.0.1",
        help="Listen on this address. Only this machine can reach the default, %(default)s. "
        "Use 0.0.0.0 to listen on all of the machine's addresses.",
    )
    http.add_argument(
        "--port",
        type=_port,
        default=8000,
        help="Listen on this port. The default is %(default)s, and 0 takes any free port.",
    )
    http.add_argument(
        "--served-model-name",
        metavar="NAME",
        help="Give the model this name in lists and replies. The default is the name of the "
        "thinker's model.",
    )
    http.add_argument(
        "--head-start",
        action=argparse.BooleanOptionalAction,
        help="In Realtime sessions, transcribe and answer a spoken turn as soon as the speaker "
        "pauses, and discard that work if they go on. Replies then begin sooner. By default the "
        "server does this with its own models, but sends no unfinished turn to a remote thinker.",
    )

    access = parser.add_argument_group("access")
    access.add_argument(
        "--api-key",
        metavar="KEY",
        help="Require clients to send the header 'Authorization: Bearer KEY'. Health, metrics and "
        "the lists of models and built-in voices stay open, and Realtime also takes the client "
        "secrets that were made with this key. The default is the value of "
        f"{KEY_VARIABLE}, which keeps the key out of the list of processes.",
    )
    access.add_argument(
        "--require-api-key",
        action="store_true",
        help=f"Refuse to start unless --api-key or {KEY_VARIABLE} gives a key, so that a "
        "forgotten variable cannot leave the server open.",
    )
    access.add_argument(
        "--cors-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="Let web pages from this origin call the server, or from any origin with '*'. "
        "Repeat the flag for several origins.",
    )
    access.add_argument(
        "--allow-media-host",
        action="append",
        default=[],
        metavar="HOST[:PORT]",
        help="Fetch the http and https URLs of a request's images, audio and video from this "
        "host. Repeat the flag for several hosts. By default the server fetches no URL.",
    )
    access.add_argument(
        "--allow-media-folder",
        type=Path,
        metavar="DIR",
        help="Open a request's file:// URLs if they lie within this folder. By default the "
        "server opens none.",
    )

    wyoming = parser.add_argument_group(
        "Home Assistant",
        "Wyoming is the protocol of Home Assistant's voice services. It has no authentication, so "
        "anyone who can reach its port can use the models and the stored voices without the key.",
    )
    wyoming.add_argument(
        "--wyoming-port",
        type=_port,
        metavar="PORT",
        help="Also serve Wyoming, on this port. Home Assistant's usual port for speech is 10200.",
    )
    wyoming.add_argument(
        "--wyoming-host",
        metavar="HOST",
        help="Listen for Wyoming on this address. The default is --host. With an API key and a "
        "--host that other machines can reach, this flag is required.",
    )
    wyoming.add_argument(
        "--wyoming-discovery",
        action="store_true",
        help="Announce Wyoming's address and port by mDNS, so that Home Assistant offers to add "
        "the server. Other machines must be able to reach that address.",
    )


def main(args: argparse.Namespace, pipeline: Pipeline) -> int:
    # Imported here so that --help does not wait for FastAPI.
    from omni_serve.server.listen import run_server
    from omni_serve.server.service import ServerOptions

    _check_flags(args)
    options = ServerOptions(
        host=args.host,
        port=args.port,
        model_name=args.served_model_name,
        head_start=args.head_start,
        api_key=_api_key(args),
        cors_origins=tuple(origin.rstrip("/") for origin in args.cors_origin),
        media_hosts=tuple(host.lower() for host in args.allow_media_host),
        media_folder=args.allow_media_folder,
        wyoming_host=args.wyoming_host,
        wyoming_port=args.wyoming_port,
        wyoming_discovery=args.wyoming_discovery,
    )
    # A signal that stops the server at once does so by cancelling it.
    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(run_server(pipeline, options, args.trace))
    return 0


def _check_flags(args: argparse.Namespace) -> None:
    if args.allow_media_folder and not args.allow_media_folder.is_dir():
        raise ConfigError(f"--allow-media-folder: {args.allow_media_folder} is not a folder")
    if args.wyoming_port is None:
        if args.wyoming_host is not None:
            raise ConfigError("--wyoming-host needs --wyoming-port")
        if args.wyoming_discovery:
            raise ConfigError("--wyoming-discovery needs --wyoming-port")
    elif args.wyoming_port == args.port and args.port != 0:
        raise ConfigError(f"--wyoming-port and --port are both {args.port}: each needs its own")


def _api_key(args: argparse.Namespace) -> str | None:
    key = args.api_key
    if key is None:
        key = os.environ.get(KEY_VARIABLE)
    if key is None:
        if args.require_api_key:
            raise ConfigError(
                f"there is no API key: set {KEY_VARIABLE}. To serve anyone who can reach "
                f"{args.host} with no key, run `serve --host {args.host}` without --require-api-key"
            )
        return None
    if not key.strip():
        raise ConfigError(f"the API key is empty: give --api-key or {KEY_VARIABLE} a value")
    return key.strip()


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 65535")
    return int(text)

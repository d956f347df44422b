"""`omni-serve bench`: measures first audio and stalls of any OpenAI-compatible server."""

import argparse
import asyncio
import json
import math
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import httpx

from omni_serve.batch.prompts import read_prompts
from omni_serve.bench.benchmark import CrowdLoad, Load, PoissonLoad, run_loads, warm_up
from omni_serve.bench.clients import connect
from omni_serve.bench.summary import RunFigures
from omni_serve.bench.workload import RequestTemplate
from omni_serve.errors import ConfigError
from omni_serve.files import atomic_write, explain_write_errors

_DEFAULT_CROWDS = [1, 8]
_DESCRIPTION = """\
Measures any OpenAI-compatible server under load. Each simulated listener sends one request and
streams the reply into a player that has no extra buffer. "First audio" is the time from sending the
request until the first sample above -40 dB plays; playing begins once 100 ms of audio has arrived.
A "stall" is a gap of more than 100 ms after that. "Audio s/s" is the seconds of audio received for
each second of the run. One warm-up request comes first and is not counted. The exit status is 1 if
a request failed; a refusal with 429 is counted apart and is no failure."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = _DESCRIPTION
    parser.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help="Save every figure of every run to this file, with the CPU time of this command.",
    )
    _add_server_arguments(parser)
    _add_load_arguments(parser)
    _add_request_arguments(parser)


def _add_server_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    group.add_argument(
        "--url",
        default="http://127.0.0.1:8000",
        help="The server's address, with or without /v1. The default is %(default)s.",
    )
    group.add_argument("--api-key", metavar="KEY", help="Send this key as a bearer token.")
    group.add_argument(
        "--timeout",
        type=_at_least(0.001, float),
        default=120.0,
        metavar="S",
        help="A request fails after this many seconds without a byte. The default is %(default)g.",
    )


def _add_load_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("load")
    group.add_argument(
        "--listeners",
        type=_at_least(1, int),
        nargs="+",
        metavar="N",
        help="Measure a crowd of N listeners, for each N given. "
        "Without this flag or --rate, the crowds are of 1 and of 8.",
    )
    group.add_argument(
        "--within",
        type=_at_least(0, float),
        default=4.0,
        metavar="S",
        help="A crowd's listeners arrive at random within this many seconds. "
        "The default is %(default)g.",
    )
    group.add_argument(
        "--rate",
        type=_at_least(0.001, float),
        nargs="+",
        metavar="R",
        help="Measure Poisson arrivals of R listeners a second, for each R given.",
    )
    group.add_argument(
        "--seconds",
        type=_at_least(0.001, float),
        default=60.0,
        metavar="S",
        help="The arrivals of --rate go on for this many seconds. The default is %(default)g.",
    )
    group.add_argument(
        "--runs",
        type=_at_least(1, int),
        default=3,
        metavar="N",
        help="Run each crowd and each rate this many times. The default is %(default)s.",
    )
    group.add_argument(
        "--seed",
        type=_at_least(0, int),
        default=0,
        metavar="N",
        help="The same seed gives the same arrival times and texts. The default is %(default)s.",
    )


def _add_request_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("requests")
    group.add_argument(
        "--route",
        choices=("speech", "chat", "text"),
        default=RequestTemplate.route,
        help='"speech" has three sentences read aloud, which take about 16 s. "chat" asks a short '
        'question and gets text and audio. "text" asks the same without audio, and reports the '
        "tokens a second by the server's own count. The default is %(default)s.",
    )
    group.add_argument(
        "--txt-prompts",
        type=Path,
        metavar="FILE",
        help="Send the texts in this prompt file, in order, instead of the built-in ones.",
    )
    group.add_argument(
        "--model",
        metavar="NAME",
        help="The model that each request names. The default is OpenAI's name for the route.",
    )
    group.add_argument(
        "--voice",
        default=RequestTemplate.voice,
        metavar="NAME",
        help="The voice that each request names. The default is %(default)s.",
    )
    group.add_argument(
        "--system-prompt",
        default=RequestTemplate.system_prompt,
        metavar="TEXT",
        help='The system prompt for chat and text; "" sends none. The default is "%(default)s"',
    )
    group.add_argument(
        "--max-tokens",
        type=_at_least(1, int),
        default=RequestTemplate.max_tokens,
        metavar="N",
        help="The most tokens in a reply, for chat and text. The default is %(default)s.",
    )
    group.add_argument(
        "--temperature",
        type=float,
        default=RequestTemplate.temperature,
        metavar="T",
        help="The sampling temperature, for chat and text. The default is %(default)s.",
    )
    group.add_argument(
        "--top-p",
        type=float,
        default=RequestTemplate.top_p,
        metavar="P",
        help="The nucleus sampling threshold, for chat and text. The default is %(default)s.",
    )


def _at_least(minimum: float, parse: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = parse(text)
        if not minimum <= value < math.inf:
            raise argparse.ArgumentTypeError(f"must be {minimum} or more")
        return value

    return number


def main(args: argparse.Namespace) -> int:
    if not _is_http_url(args.url):
        raise ConfigError(f"--url {args.url!r} should look like http://127.0.0.1:8000")
    if args.json and not args.json.absolute().parent.is_dir():
        raise ConfigError(f"--json: there is no folder {args.json.parent}")
    template = RequestTemplate(
        route=args.route,
        model=args.model,
        voice=args.voice,
        system_prompt=args.system_prompt,
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        top_p=args.top_p,
    )
    runs = asyncio.run(_run_and_print(args, template))
    if args.json:
        report = {"url": args.url, "request": asdict(template), "runs": runs}
        with explain_write_errors(args.json), atomic_write(args.json) as file:
            file.write(json.dumps(report, indent=2).encode() + b"\n")
    if any(run["errors"] for run in runs):
        return 1
    return 0


def _is_http_url(url: str) -> bool:
    try:
        return httpx.URL(url).scheme in ("http", "https")
    except httpx.InvalidURL:
        return False


def _loads(args: argparse.Namespace) -> list[Load]:
    """Returns the load of every run, in order."""
    sizes = args.listeners or []
    rates = args.rate or []
    if not sizes and not rates:
        sizes = _DEFAULT_CROWDS
    loads: list[Load] = []
    for size in sizes:
        loads += [CrowdLoad(size, args.within)] * args.runs
    for rate in rates:
        loads += [PoissonLoad(rate, args.seconds)] * args.runs
    return loads


def _own_texts(path: Path | None) -> list[str]:
    if path is None:
        return []
    texts = []
    for prompt in read_prompts(path):
        if not isinstance(prompt.content, str):
            raise ConfigError(f"{path}: bench takes only prompts that are text")
        texts.append(prompt.content)
    return texts


async def _run_and_print(args: argparse.Namespace, template: RequestTemplate) -> list[RunFigures]:
    own_texts = _own_texts(args.txt_prompts)
    runs: list[RunFigures] = []
    async with connect(args.url, args.api_key, args.timeout) as http:
        await warm_up(http, template)
        columns = _columns(template.route)
        titles = list(columns)
        _print_row("load", titles, titles)
        async for load, figures in run_loads(http, template, _loads(args), args.seed, own_texts):
            runs.append(figures)
            cells = [cell(figures) for cell in columns.values()]
            _print_row(f"{load.kind} {load.size:g}", titles, cells)
            for error, count in figures["errors"].items():
                print(f"  {count} failed: {error}", file=sys.stderr)
    return runs


def _columns(route: str) -> dict[str, Callable[[RunFigures], str]]:
    """Returns the title of each column of the table, and the function that gives its cell."""
    counts: dict[str, Callable[[RunFigures], str]] = {
        "listeners": lambda run: str(run["listeners"]),
        "429": lambda run: str(run["refused"]),
        "failed": lambda run: str(sum(run["errors"].values())),
    }
    if route == "text":
        return {**counts, "tokens/s": lambda run: f"{run['tokens_per_second']:.1f}"}
    return {
        **counts,
        "first audio p50": lambda run: _format_seconds(run["first_audio_p50"]),
        "first audio p90": lambda run: _format_seconds(run["first_audio_p90"]),
        "stalls": lambda run: str(run["stalls"]),
        "audio s/s": lambda run: f"{run['audio_per_second']:.1f}",
    }


def _format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.3f} s"


def _print_row(label: str, titles: list[str], cells: list[str]) -> None:
    row = label.ljust(12)
    for title, cell in zip(titles, cells, strict=True):
        row += "  " + cell.rjust(max(len(title), 6))
    print(row, flush=True)

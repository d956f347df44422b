"""Runs a benchmark: python scripts/bench NAME [FLAG...]. With no name, it lists them.

A benchmark is a module in this folder. Its docstring's first line is its line in the list, and
`run(args, report)` measures and returns the exit status, if any. It may have
`add_arguments(parser)`. `report.table` and `report.row` print its figures and, with --json, save
them beside the command and a description of the machine. guided.py is a short example.
"""

import argparse
import ast
import importlib
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def summaries() -> dict[str, str]:
    """Read from the source, since importing them all would take seconds."""
    paths = sorted(HERE.glob("[!_]*.py"))
    modules = {path.stem.replace("_", "-"): ast.parse(path.read_bytes()) for path in paths}
    return {name: str(ast.get_docstring(tree)).splitlines()[0] for name, tree in modules.items()}


def main() -> int | None:
    # In place of this folder, where vllm.py would hide the library.
    sys.path[0] = str(HERE.parents[1])
    from scripts.bench.support.report import Report

    known, (name, *flags) = summaries(), sys.argv[1:] or ["--help"]
    if name not in known:
        print("usage: python scripts/bench NAME [--help]\n")
        for other, summary in known.items():
            print(f"  {other:17}{summary}")
        if name not in ("-h", "--help"):
            sys.exit(f"\nThere is no benchmark named {name!r}.")
        return 0
    benchmark = importlib.import_module(f"scripts.bench.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(
        f"python scripts/bench {name}",
        description=benchmark.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if hasattr(benchmark, "add_arguments"):
        benchmark.add_arguments(parser)
    parser.add_argument("--json", type=Path, help="save the figures and the machine's description")
    args = parser.parse_args(flags)
    if args.json and not args.json.absolute().parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    return benchmark.run(args, Report([name, *flags], args.json))


if __name__ == "__main__":
    sys.exit(main())

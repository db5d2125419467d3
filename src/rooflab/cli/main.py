"""The `rooflab` command. A subcommand NAME is `NAME_arguments(parser)` and `NAME_command(args)` in its module."""

import argparse
import contextlib
import io
import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from rooflab import __version__
from rooflab.errors import RooflabError, machine_error, unknown
from rooflab.files import jsonable

COMMANDS = {
    "book": ("notebooks", "run the notebooks and build the site"),
    "run": ("notebooks", "run notebooks through papermill, per GPU"),
    "collect": ("notebooks", "store the results that executed notebooks carry"),
    "compare": ("notebooks", "list what got faster, slower or compiles differently between two runs"),
    "results": ("notebooks", "list the stored results, or export them to CSV"),
    "lab": ("notebooks", "open JupyterLab on your own copy of the notebooks"),
    "specs": ("cards", "show the spec table, or one GPU"),
    "detect": ("cards", "identify this machine's GPUs, or those in pasted tool output"),
    "roofline": ("cards", "find the bound and the shortest possible time of some work"),
    "llm": ("cards", "find the decode and prefill ceilings of a language model"),
    "inspect": (
        "launches",
        "compile a kernel, script or HIP program for any GPU: its machine code, faults and predicted time",
    ),
    "emulate": ("launches", "run a kernel, script or HIP program on the CPU, from the machine code of an AMD GPU"),
    "toolchain": ("launches", "print the folder that stands in for ROCm, for building HIP projects without it"),
    "verify": ("measuring", "check a kernel against float64, in five stages"),
    "bench": ("measuring", "verify a kernel, then time it beside the baselines"),
    "tune": ("measuring", "search launch configurations on this GPU, and keep the best"),
    "trial": ("measuring", "decide whether to keep or revert an edit to a kernel"),
    "profile": ("cards", "rank the kernels in a profiler's output"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RooflabError(f"{message} (see '{self.prog} --help')")


def build_parser(command: str | None) -> argparse.ArgumentParser:
    """The parser, with the arguments of `command` alone, so that no other command's imports are paid for."""
    parser = _Parser(prog="rooflab", description="GPU kernel performance for AMD Instinct and Radeon.")
    parser.add_argument("--version", action="version", version=f"rooflab {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (home, summary) in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name == command:
            module = import_module(f"rooflab.cli.{home}")
            getattr(module, f"{name}_arguments")(subparser)
            subparser.add_argument("--json", action="store_true", help="print JSON alone on standard output")
            subparser.set_defaults(execute=getattr(module, f"{name}_command"))
    return parser


def _dispatch(argv: list[str]) -> int:
    command = argv[0] if argv and not argv[0].startswith("-") else None
    if command is not None and command not in COMMANDS:
        raise unknown("command", command, COMMANDS)
    parser = build_parser(command)
    # What follows `--` belongs to the user's program, for the commands that declare `passed_on`.
    split = argv.index("--") if "--" in argv else len(argv)
    args, strays = parser.parse_known_args(argv[:split])
    if strays:
        hint = "; put the other program's options after --" if hasattr(args, "passed_on") else ""
        raise RooflabError(f"unrecognized arguments: {' '.join(strays)}{hint} (see 'rooflab {command or ''} --help')")
    if hasattr(args, "passed_on"):
        args.passed_on = argv[split + 1 :]
    elif split < len(argv):
        args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 0
    with contextlib.redirect_stdout(sys.stderr):
        report = args.execute(args)
    try:
        print(json.dumps(jsonable(report.data), indent=2) if args.json else report, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would try again as it exits.
        raise
    return 0 if report.ok else 1


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 passed, 1 failed or incomplete, 2 bad input or a fault of the machine."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # An ASCII locale is one that nobody chose. Windows pipes may lack µ.
            stream.reconfigure(encoding="utf-8" if stream.encoding == "ascii" else None, errors="replace")
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        print("rooflab: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        return 141
    except (RooflabError, OSError, MemoryError) as error:
        shown = error if isinstance(error, RooflabError) else machine_error(error) or error
        print(f"rooflab: {shown}", file=sys.stderr)
        return 2

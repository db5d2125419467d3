"""The commands that compile launches for a GPU that need not be here."""

import argparse
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rooflab.api.emulate import emulate
from rooflab.api.inspect import inspect
from rooflab.api.programs import kind_of
from rooflab.api.subject import CANDIDATE_TIMEOUT_S
from rooflab.api.toolchain import toolchain
from rooflab.checks.rules import RULES
from rooflab.cli.options import add_gpu, add_size
from rooflab.errors import RooflabError
from rooflab.files import bundled
from rooflab.report.inspection import Inspection
from rooflab.report.table import Blocks, Report


def _arguments(parser: argparse.ArgumentParser, default_size: str) -> None:
    parser.epilog = (
        "A script, module or program is EXECUTED, once for each GPU, with your permissions: give only code that "
        "you would run. Its own arguments go after `--`. "
        f"Rules: {', '.join(f'{rule} ({severity})' for rule, (severity, _) in RULES.items())}."
    )
    parser.set_defaults(passed_on=[])
    parser.add_argument(
        "subject",
        nargs="*",
        metavar="KERNEL|FILE",
        help="a built-in kernel, a candidate file, a Python script, HIP or CUDA sources, a HIP executable "
        "or a code object; with -m, the module's arguments",
    )
    parser.add_argument("-m", dest="module", metavar="MODULE", help="execute a module, as in `-m pytest tests/`")
    add_gpu(
        parser,
        action="append",
        help="a product or a target, or `all` for the seven AMD targets; repeatable (default: yours, else mi300x)",
    )
    add_size(parser, help=f"for a kernel or a candidate: a named size, or axes such as M=64,N=64,K=64 ({default_size})")
    parser.add_argument("--dtype", help="for a kernel or a candidate: fp16, bf16 or fp32 (default: bf16)")
    parser.add_argument(
        "--cflags", metavar="OPTIONS", help='for HIP sources: compiler options, as in --cflags="-DN=4 -Iinc"'
    )
    parser.add_argument("--kernel", action="append", default=[], metavar="NAME", help="only this kernel; repeatable")
    parser.add_argument("--strict", action="store_true", help="also fail on warnings")
    parser.add_argument("--ignore", action="append", default=[], metavar="RULE", help="leave a rule out; repeatable")
    parser.add_argument("--baseline", metavar="OLD.json", help="fail only on findings that this --json output lacks")
    parser.add_argument("--assembly", action="store_true", help="print each launch's assembly under its source lines")
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="S",
        help=f"seconds for each GPU (default: no limit for a script, {CANDIDATE_TIMEOUT_S} for a candidate)",
    )


def _command(command: Callable[..., Inspection], args: argparse.Namespace, **own: Any) -> Report:
    subject = args.subject
    if args.module is None and len(subject) > 1:
        if kind_of(subject[0]) != "sources":
            raise RooflabError(f"give one kernel or script; its arguments go after `--`: -- {subject[1]}")
        subject = [subject]
    report = command(
        *subject, *args.passed_on, module=args.module, gpu=args.gpu, size=args.size, dtype=args.dtype,
        kernel=args.kernel, strict=args.strict, ignore=args.ignore, baseline=args.baseline, timeout_s=args.timeout,
        cflags=args.cflags, **own,
    )  # fmt: skip
    tables = list(report.tables)
    if command is emulate and args.module == "pytest" and not args.kernel:  # A suite's launches would fill pages.
        tables = [each for each in tables[:-1] if isinstance(each, Blocks)] + tables[-1:]
    if any(launch["findings"] for launch in report.launches):
        tables[-1] = replace(tables[-1], notes=[*tables[-1].notes, f"The guides are in {bundled('knowledge')}{os.sep}"])
    if args.assembly:
        tables = [*map(report.assembly, range(len(report.launches))), *tables]
    return replace(report, tables=tables)


def inspect_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments(parser, "default: large")


def inspect_command(args: argparse.Namespace) -> Report:
    return _command(inspect, args)


def emulate_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments(parser, "default: a small one")
    parser.add_argument(
        "--all-configs",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="run and compare every configuration of an autotuner, or only the first that fits",
    )
    parser.add_argument("--no-limit", action="store_true", help="let a launch run however long its loops are")
    parser.add_argument(
        "--matrix-sums",
        choices=("auto", "exact", "fast"),
        default="auto",
        help="add within matrix instructions as the card does, or fast (default: exact in small launches)",
    )
    parser.add_argument(
        "--who-wrote",
        action="append",
        default=[],
        metavar="NAME[INDEX]",
        help="say which line and lane last stored this element of a kernel's parameter; can be repeated",
    )


def emulate_command(args: argparse.Namespace) -> Report:
    own = {name: getattr(args, name) for name in ("all_configs", "no_limit", "matrix_sums", "who_wrote")}
    return _command(emulate, args, **own)


def toolchain_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The folder has bin/hipcc, the headers, the libraries and CMake's packages. It is built on first use."
    )


def toolchain_command(args: argparse.Namespace) -> Report:
    return toolchain()

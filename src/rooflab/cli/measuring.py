"""The commands that check and time a kernel."""

import argparse

from rooflab.cli.options import add_device, add_gpu, add_size
from rooflab.hardware.target import require_triton
from rooflab.process import TIMEOUT_S
from rooflab.report.table import Report


def add_subject(parser: argparse.ArgumentParser, dtype_default: str, files_only: bool = False) -> None:
    candidate = "a candidate file, or for `tune` and `trial` with --gpu a script, which is executed"
    if files_only:
        parser.add_argument("kernel", metavar="FILE", help=candidate)
    else:
        parser.add_argument("kernel", metavar="KERNEL|FILE", help=f"a built-in kernel, or {candidate}")
    parser.add_argument("--dtype", help=f"fp16, bf16 or fp32 (default: {dtype_default})")
    add_device(parser)
    parser.add_argument(
        "--timeout", type=float, default=TIMEOUT_S, metavar="S",
        help="seconds after which one step of a candidate, compiling included, is a hang (default: %(default)g)",
    )  # fmt: skip


def verify_arguments(parser: argparse.ArgumentParser) -> None:
    add_subject(parser, "fp16 at every size, and the others at a few")
    add_gpu(parser, help="the GPU to verify on, emulated unless it is here (default: the one here, or else mi300x)")


def verify_command(args: argparse.Namespace) -> Report:
    require_triton()  # Before anything imports torch.
    from rooflab.api.verify import verify

    return verify(args.kernel, args.dtype, args.device, args.timeout, gpu=args.gpu)


def bench_arguments(parser: argparse.ArgumentParser) -> None:
    add_subject(parser, "bf16")
    add_size(
        parser, action="append", help="a named size, `all`, or axes such as M=64,N=64,K=64; repeatable (default: large)"
    )


def bench_command(args: argparse.Namespace) -> Report:
    require_triton()  # Before anything imports torch.
    from rooflab.api.bench import bench

    return bench(args.kernel, args.size, args.dtype, args.device, args.timeout)


def tune_arguments(parser: argparse.ArgumentParser) -> None:
    bench_arguments(parser)
    parser.set_defaults(passed_on=[])
    add_gpu(parser, help="the GPU to tune for; unless it is here, the search is by prediction (default: the one here)")


def tune_command(args: argparse.Namespace) -> Report:
    require_triton()  # Before anything imports torch.
    from rooflab.api.tune import tune

    return tune(args.kernel, args.size, args.dtype, args.device, args.timeout, gpu=args.gpu, arguments=args.passed_on)


def trial_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 0 for keep and 1 for revert. Only --restore changes FILE."
    add_subject(parser, "that of the earlier trials, else bf16", files_only=True)
    add_size(
        parser,
        help="a named size, or axes such as M=64,N=64,K=64; for a script or a program, its arguments at full size "
        "(default: that of the earlier trials, else large, or the arguments after --)",
    )
    add_gpu(parser, help="the GPU to judge for; unless it is here, by emulation and prediction (default: the log's)")
    parser.add_argument("--cflags", help="for a HIP program: options for the compiler")
    parser.add_argument("--replay", action="store_true", help="time a modelled log's versions on the GPU that is here")
    parser.set_defaults(passed_on=[])
    parser.add_argument("--note", default="", metavar="TEXT", help="what this edit tries, for the log")
    parser.add_argument(
        "--log", metavar="DIR", help="folder of the log and the copies (default: NAME.trials beside FILE)"
    )
    parser.add_argument("--restore", action="store_true", help="put the best version back into FILE, and run nothing")


def trial_command(args: argparse.Namespace) -> Report:
    if not args.restore:
        require_triton()  # Before anything imports torch.
    from rooflab.api.trial import trial

    return trial(
        args.kernel, args.size, args.dtype, args.device, note=args.note, log=args.log, restore=args.restore,
        gpu=args.gpu, arguments=args.passed_on, cflags=args.cflags, replay=args.replay,
        timeout_s=args.timeout,
    )  # fmt: skip

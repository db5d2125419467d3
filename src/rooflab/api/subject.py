"""What `inspect` and `emulate` share: from their options to a job for a backend, and on to the report."""

import ast
import contextlib
import copy
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rooflab.api import programs
from rooflab.backends import NotEmulated, runs
from rooflab.backends.base import Settings
from rooflab.backends.emulation import check_emulated
from rooflab.backends.events import Run
from rooflab.checks.rules import RULES
from rooflab.errors import RooflabError, unknown
from rooflab.files import PathLike
from rooflab.hardware import AMD_TARGETS, Gpu, example_gpu, usable_device
from rooflab.hardware.target import Target, require_triton
from rooflab.kernels import KERNELS, find_workload
from rooflab.process import check_timeout
from rooflab.progress import progress
from rooflab.report.baseline import Baseline
from rooflab.report.inspection import Inspection, inspection
from rooflab.suite.junit import fail_junit
from rooflab.user_code import parse, read_source

CANDIDATE_TIMEOUT_S = 300
DEFAULT_GPU = "mi300x"


def examine(
    settings: Settings,
    subject: Any,
    args: tuple,
    kwargs: dict[str, Any],
    gpu: str | Gpu | Sequence[str | Gpu] | None,
    module: str | None,
    size: Any,
    dtype: Any,
    kernel: str | Iterable[str],
    strict: bool,
    ignore: str | Iterable[str],
    baseline: PathLike | None,
    timeout_s: float | None,
    cflags: str | Sequence[str] | None,
) -> Inspection:
    kind = programs.kind_of(subject) if module is None else None
    gpu = gpu or (programs.gpus_of(subject) if kind == "code object" else None)
    gpus, ignored, settings = (
        gpus_named(gpu, settings),
        _names(ignore),
        replace(settings, kernels=frozenset(_names(kernel))),
    )
    for rule in sorted(ignored - set(RULES)):
        raise unknown("rule", rule, RULES)
    old = Baseline.read(baseline) if baseline is not None else None
    check_timeout(timeout_s)
    where = None if baseline is None else os.path.abspath(baseline)
    settings = replace(settings, strict=strict, ignored=frozenset(ignored), baseline=where)
    given = {"size": size, "dtype": dtype, "cflags": None if kind else cflags}
    shape = {name: value for name, value in given.items() if value is not None}
    with contextlib.ExitStack() as cleanup:
        if settings.emulate and len(gpus) > 1:
            samples = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rooflab-")))
            settings = replace(settings, questions=replace(settings.questions, samples=samples))
        name, done = _run(subject, kind, (args, kwargs), module, shape, cflags, gpus, settings, timeout_s)
        report = inspection(name, done, settings, strict, ignored, old)
    for path in {path for run in done for path in run.junit_files if not report.passed}:
        fail_junit(path, repr(report.tables[-1]))
    return report


def _run(
    subject: Any, kind: programs.ProgramKind | None, arguments: tuple[tuple, dict[str, Any]], module: str | None,
    shape: dict[str, Any], cflags: str | Sequence[str] | None, gpus: list[Gpu], settings: Settings,
    timeout_s: float | None,
) -> tuple[str, list[Run]]:  # fmt: skip
    """The subject's name, and what it did."""
    args, kwargs = arguments
    if callable(subject) and module is None:
        if hasattr(subject, "arg_names"):
            raise RooflabError("give the function that launches the kernel, such as `lambda x: kernel[grid](x)`")
        made = functools.partial(function_job, subject, (args, kwargs | shape), settings, len(gpus) > 1)
        return getattr(subject, "__name__", "the function"), runs.run_here(made, gpus, settings)
    if kwargs:
        raise RooflabError(f"there is no option {next(iter(kwargs))!r}; only a function takes keywords of its own")
    if kind:
        if shape:
            raise RooflabError(f"--{next(iter(shape))} is not for HIP programs; their own arguments go after `--`")
        for each in gpus:
            check_emulated(each)
        return programs.run(subject, kind, [str(each) for each in args], cflags, gpus, settings, timeout_s)
    if cflags is not None:
        raise RooflabError("--cflags is for HIP sources")
    return _run_program(subject, [str(each) for each in args], module, shape, gpus, settings, timeout_s)


def _names(names: str | Iterable[str]) -> set[str]:
    return {each.strip() for name in ([names] if isinstance(names, str) else names) for each in name.split(",")}


def gpus_named(names: str | Gpu | Sequence[str | Gpu] | None, settings: Settings) -> list[Gpu]:
    if not names:
        try:
            device = usable_device()
        except RooflabError as error:
            progress(f"{error}; taking the {DEFAULT_GPU}")
            device = None
        suits = device and (str(device.arch).startswith("gfx") or not settings.emulate)
        names = (device.gpu or device.arch) if device and suits else DEFAULT_GPU
    listed = list(names) if isinstance(names, list | tuple) else [names]
    gpus = [example_gpu(one) for name in listed for one in (AMD_TARGETS if str(name).lower() == "all" else [name])]
    for gpu in gpus:
        Target.of(gpu)
        if settings.emulate:
            check_emulated(gpu)
    return list({gpu.id: gpu for gpu in gpus}.values())


def function_job(fn: Callable[..., object], arguments: Any, settings: Settings, copied: bool) -> runs.Job:
    require_triton()
    from rooflab.frontends.torch.sides import each_tensor, tensors_in

    if settings.emulate:
        if any(tensor.is_meta for tensor in tensors_in(arguments)):
            raise RooflabError("emulate computes values, and meta tensors hold none; give CPU tensors, or use inspect")
        arguments = each_tensor(lambda tensor: tensor.cpu(), arguments)
        if copied:
            shared: dict[int, Any] = {}  # Views of one storage stay views of one.
            arguments = each_tensor(
                lambda each: copy.deepcopy(each.detach(), shared).requires_grad_(each.requires_grad), arguments
            )
    return runs.Job(fn, *arguments)


def _run_program(
    subject: Any,
    arguments: list[str],
    module: str | None,
    shape: dict[str, Any],
    gpus: list[Gpu],
    settings: Settings,
    timeout_s: float | None,
) -> tuple[str, list[Run]]:
    """The name of a built-in kernel, a candidate, a script or a module, and what it did."""
    if module is not None:
        name = module
        job = runs.Job(runs.run_module, (module, arguments if subject is None else [str(subject), *arguments]))
    elif not isinstance(subject, str | os.PathLike):
        raise RooflabError("name a built-in kernel, a script or a function, or a module with -m")
    elif subject in KERNELS:
        if arguments:
            raise RooflabError(f"{subject} is a built-in kernel and takes no arguments; use --size and --dtype")
        _inputs(find_workload(str(subject)), shape, settings, "meta")
        settings = replace(settings, advises=False)  # Its launch options are not the user's to change.
        job = runs.Job(_launch_workload, (str(subject), shape, settings))
        return str(subject), runs.run_here(lambda: job, gpus, settings)
    else:
        name, path = os.fspath(subject), Path(subject)
        if path.is_dir():
            raise RooflabError(f"{name} is a folder; for its tests, use `-m pytest {name}`")
        if not path.exists() and path.name == name and not path.suffix:
            raise unknown("kernel", name, KERNELS)
        if is_candidate(path) and not arguments:
            job = runs.Job(_launch_workload, (path, shape, settings))
            return name, runs.run_in_child(job, gpus, settings, timeout_s or CANDIDATE_TIMEOUT_S)
        job = runs.Job(runs.run_script, (path, arguments))
    if shape:
        option = next(iter(shape))
        raise RooflabError(f"--{option} is for built-in kernels and candidates; {name}'s own arguments go after `--`")
    return name, runs.run_in_child(job, gpus, settings, timeout_s)


def is_candidate(path: Path) -> bool:
    """Told from the source, because a script must not be executed with no backend."""
    names = set()
    for node in ast.walk(parse(read_source(path), path)):
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
    return "kernel_fn" in names and bool(names & {"KERNEL_TYPE", "make_inputs"})


def _inputs(workload: Any, shape: dict[str, Any], settings: Settings, device: str) -> tuple[dict[str, Any], str]:
    size = shape.get("size", workload.check_sizes[0] if settings.emulate else "large")
    dtype = str(shape.get("dtype", workload.dtypes[0]))
    return workload.inputs(size, dtype, device), dtype


def _launch_workload(subject: str | Path, shape: dict[str, Any], settings: Settings) -> None:
    from rooflab.measure.calls import call, judge
    from rooflab.measure.candidate import load_candidate
    from rooflab.measure.check import Wrong
    from rooflab.measure.own_operation import is_unchecked

    try:
        workload = load_candidate(subject) if isinstance(subject, Path) else find_workload(subject)
        inputs, dtype = _inputs(workload, shape, settings, "cuda" if settings.emulate else "meta")
    except NotEmulated:
        raise
    except RooflabError as error:
        raise runs.BadInput(str(error)) from None
    if not settings.emulate or is_unchecked(workload):
        workload.launcher(**inputs)
        if settings.emulate:
            raise RooflabError("it has no `reference`, so its values were not checked")
        return
    try:
        judge(workload, inputs, call(workload, inputs, guarded=False)[0], dtype)
    except Wrong as error:
        raise AssertionError(str(error)) from None

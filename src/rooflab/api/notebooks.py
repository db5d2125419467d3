"""The commands on notebooks: run them, build the book from them, and open them in JupyterLab."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rooflab.errors import MachineError, RooflabError, unknown
from rooflab.files import PathLike
from rooflab.progress import progress
from rooflab.publish.lab import copy_to, default_folder, serve
from rooflab.publish.runner.job import DEFAULT_TIMEOUT_S, Ending, Job, is_current
from rooflab.publish.runner.local import run_local
from rooflab.publish.runner.notebook import our_notebooks, read_notebook
from rooflab.publish.runner.plan import Batch, plan, read_batch
from rooflab.publish.runner.slurm import run_on_slurm
from rooflab.publish.site.build import build_html, earlier_site, publish, work_folder
from rooflab.publish.site.sources import check_address, drawing, gather
from rooflab.report.table import Report, Table
from rooflab.store import Row, load_results
from rooflab.store.runs import read_executed
from rooflab.store.stored import FOLDER_VARIABLE, results_folder
from rooflab.verdict import Entry, decide

_COLUMNS = ("notebook", "gpu", "mode", "status", "seconds", "output")


def _row(job: Job, ending: Ending, out: PathLike) -> Row:
    try:
        result, has_output = read_executed(job.output), ending.status != "failed"  # Else it is an earlier run's.
    except RooflabError:
        result, has_output = None, job.output.exists()
    return {
        "notebook": job.notebook.stem,
        "gpu": job.gpu,
        "mode": result.parameters.get("mode") if result and has_output else None,
        "status": ending.status,
        "reason": ending.reason or None,
        "seconds": ending.seconds,
        "output": str(Path(out, job.gpu, job.output.name)) if has_output else None,
    }


def _execute(planned: Sequence[Job], out: PathLike, force: bool = False, slots: int | None = None) -> list[Row]:
    """Run what is not up to date. A fault of the machine is raised once the other jobs have ended."""
    # Only its node knows whether a Slurm job is up to date: the driver there may have changed.
    endings = {job.output: Ending("cached") for job in planned if not force and job.slurm is None and is_current(job)}
    due = [job for job in planned if job.output not in endings]
    progress(f"{len(due)} to run" + (f", {len(endings)} up to date" if endings else ""))
    on_slurm = any(job.slurm is not None for job in due)
    ended = run_on_slurm(due, force, Path(out).resolve() / "slurm-logs") if on_slurm else run_local(due, force, slots)
    with contextlib.closing(ended):
        for job, ending in ended:
            endings[job.output] = ending
            progress(f"[{len(endings)}/{len(planned)}] {ending.status}: {job.name}")
    for job in planned:
        if endings[job.output].machine:
            raise MachineError(f"{job.name} met a fault of the machine: {endings[job.output].reason}")
    return [_row(job, endings[job.output], out) for job in planned]


def run(
    notebooks: PathLike | Sequence[PathLike] = (),
    gpu: str | Sequence[str] | None = None,
    parameters: Mapping[str, Any] | None = None,
    *,
    out: PathLike = "runs",
    parameter_file: PathLike | None = None,
    results: PathLike | None = None,
    device: int | None = None,
    jobs: int | None = None,
    timeout_s: float | None = None,
    force: bool = False,
    slurm: bool | Mapping[str, Any] = False,
) -> Report:
    """Run each notebook (default: every chapter) for each GPU, to `out/<gpu>/<notebook>.ipynb`.

    A chapter whose output is up to date is not run again, unless `force` is set. `slurm` is True, or Slurm settings
    that override the parameter file's. The report's `jobs` each have a `status`: ok, cached or failed.
    """
    if (jobs is not None and jobs < 1) or (timeout_s is not None and not 0 < timeout_s <= 1e9):
        raise RooflabError("--jobs and --timeout must be finite and above zero")
    if Path(out).exists() and not Path(out).is_dir():
        raise RooflabError(f"{out} is a file; --out takes a folder")
    planned = plan(
        [notebooks] if isinstance(notebooks, str | os.PathLike) else notebooks,
        [str(name).strip() for name in ([gpu] if isinstance(gpu, str | int) else gpu or ())],
        parameters or {},
        read_batch(parameter_file) if parameter_file else Batch(),
        out=Path(out).resolve(),
        variables={FOLDER_VARIABLE: str(results_folder(results).resolve())},
        device=device,
        slurm=None if slurm is False else {} if slurm is True else dict(slurm),
    )
    limit_s = timeout_s or (DEFAULT_TIMEOUT_S if slurm is False else None)  # On a cluster the limit is Slurm's.
    rows = _execute([replace(job, timeout_s=limit_s) for job in planned], out, force, jobs)
    failures = [f"{row['notebook']} on {row['gpu']} failed: {row['reason']}" for row in rows if row["reason"]]
    return Report({"jobs": rows}, [Table(rows, _COLUMNS, notes=failures)], decide([Entry.of("result", failures)]))


def book(
    out: PathLike = "_build/html",
    *,
    only: str | Sequence[str] = (),
    quick: bool = False,
    mode: str = "auto",
    results: PathLike | None = None,
    own_gpus: bool = False,
    repository: str | None = None,
) -> Report:
    """Run each chapter that is not up to date, and build the site in `out`.

    With `only`, the other chapters appear without outputs. `quick` and `mode` are the chapters' parameters. Your
    gpus.yaml is left out unless `own_gpus` is set. `repository` is the project's address, for the site to link to.
    A failed chapter or a warning from Jupyter Book still leaves a site, and a report that is not `ok`.
    """
    started, chapters = time.monotonic(), our_notebooks()
    chosen = [Path(name).stem for name in ([only] if isinstance(only, str) else only)]
    if wrong := [name for name in chosen if name not in chapters]:
        raise unknown("chapter", wrong[0], chapters)
    if results is not None and not Path(results).is_dir():
        raise RooflabError(f"{results} is not a folder; --results takes the one that 'rooflab collect' writes")
    repository = repository and check_address(repository)
    earlier_site(Path(out))
    folder = results_folder(results).resolve()
    load_results(folder=folder)  # A damaged file is named now, not once by every chapter.
    parameters = ({"quick": True} if quick else {}) | ({} if mode == "auto" else {"mode": mode})
    with work_folder(folder) as work:
        variables = {FOLDER_VARIABLE: str(folder)} | ({} if own_gpus else {"ROOFLAB_CONFIG": str(work / "no-config")})
        planned = plan(chosen, (), parameters, Batch(), out=work / "runs", variables=variables, device=None, slurm=None)
        # The chapters that compile, and of those the long ones, go first, so that the cores end together.
        planned.sort(key=lambda job: ("triton" not in read_notebook(job.notebook).code, -job.notebook.stat().st_size))
        with drawing(work, variables) as drawn:
            jobs, pages = _execute(planned, work / "runs"), drawn()
        executed = {job["notebook"]: Path(job["output"]) for job in jobs if job["status"] != "failed"}
        why_not = dict.fromkeys(chapters, "it was left out of this build")
        why_not |= {job["notebook"]: "it failed when this site was built" for job in jobs}
        staged, beside = gather(pages, executed, why_not, repository)
        progress("building the site")
        site, warnings = build_html(staged, work)
        if "index.html" in site:
            publish(site | beside, Path(out))
    index = str(Path(out, "index.html")) if "index.html" in site else None
    seconds = round(time.monotonic() - started, 1)
    faults = [f"{job['notebook']} failed: {job['reason']} (see {job['output']})" for job in jobs if job["reason"]]
    notes = [*faults, *warnings, f"Built in {seconds:.0f} s: open {index}" if index else "No site was built."]
    data = {"index": index, "seconds": seconds, "jobs": jobs, "warnings": warnings}
    return Report(data, [Table(jobs, _COLUMNS[:-1], notes=notes)], decide([Entry.of("result", faults or warnings)]))


def lab(
    folder: PathLike | None = None,
    *,
    results: PathLike | None = None,
    launch: bool = True,
    arguments: Sequence[str] = (),
) -> Report:
    """Copy the book and the examples to `folder`, never over an edit, and run JupyterLab there with `arguments`.

    The default is the copy that holds the working folder, else ./rooflab-lab.
    """
    folder = folder or default_folder()
    files = copy_to(Path(folder).resolve())
    counts = ", ".join(f"{len(names)} {state}" for state, names in files.items() if names)
    notes = [f"Your copy is in {folder}: {counts}."]
    if files["edited"]:
        notes.append(f"Left as you saved them (delete one to get the original): {', '.join(files['edited'])}.")
    status = 0
    if launch:
        progress("\n".join(notes))
        status = serve(Path(folder).resolve(), {FOLDER_VARIABLE: str(results_folder(results).resolve())}, arguments)
        notes = [f"JupyterLab {f'failed with status {status}' if status else 'has stopped'}; your copy is in {folder}."]
    return Report({"folder": str(folder), **files}, [Table([], notes=notes)], decide([Entry.of("process", status)]))

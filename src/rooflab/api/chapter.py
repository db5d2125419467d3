"""What a notebook runs for, and how its rows travel in its outputs."""

import ast
import contextlib
import html
import importlib.util
import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, is_dataclass, replace
from typing import Any

from IPython import get_ipython
from IPython.display import display

from rooflab.errors import RooflabError, unknown
from rooflab.files import jsonable
from rooflab.hardware import AMD_TARGETS, Architecture, Device, Gpu, example_gpu, software_versions
from rooflab.publish.runner.machine import Machine, absent, product_of, serving, this_machine
from rooflab.publish.runner.notebook import as_meant, declared, our_notebooks, read_notebook
from rooflab.report.table import Table
from rooflab.store import Result, Row, load_results
from rooflab.store.result import parse_result
from rooflab.store.row import check_row
from rooflab.store.runs import MIME_TYPE
from rooflab.store.stamp import path_remover, stamp
from rooflab.store.tunings import tunings_in_use

_OWN_DEFAULTS = {"gpu": "auto", "mode": "auto", "quick": False}
_started: "weakref.WeakSet[Chapter]" = weakref.WeakSet()


def _convert_parameters(given: Mapping[str, Any]) -> dict[str, Any]:
    """Do for bare papermill what `rooflab run` does: refuse a misspelt name, and read "false" as False.

    papermill runs a cell of its own straight after the parameters cell, so both are in the kernel's history.
    """
    shell = get_ipython()
    variables = shell.user_ns if shell else {}
    defaults: dict[str, Any] = {}
    for before, cell in itertools.pairwise(variables.get("In", ())):
        try:
            if cell.startswith("# Parameters\n") and "gpu" in declared(before):
                defaults, injected = declared(before), declared(cell)
                break
        except SyntaxError:
            continue
    for name in injected if defaults else ():
        if name not in defaults:
            raise unknown("parameter", name, defaults)
        if name in variables:
            variables[name] = as_meant(name, variables[name], defaults[name])
    defaults |= _OWN_DEFAULTS
    return {name: as_meant(name, item, defaults[name]) if name in defaults else item for name, item in given.items()}


def _kernels(cells: Iterable[str]) -> dict[str, str]:
    """The last definition of each Triton kernel in these cells, without its comments and layout."""
    kernels: dict[str, str] = {}
    for cell in (cell for cell in cells if ".jit" in cell):
        with contextlib.suppress(SyntaxError):
            functions = (node for node in ast.parse(cell).body if isinstance(node, ast.FunctionDef))
            kernels |= {each.name: ast.dump(each) for each in functions if each.decorator_list}
    return kernels


def _edited_kernels(chapter: str) -> list[str]:
    """The kernels of one of the book's chapters that the reader has changed."""
    shell, path = get_ipython(), our_notebooks().get(chapter)
    if not (shell and path):
        return []
    ours, theirs = _kernels(read_notebook(path).cells), _kernels(shell.user_ns.get("In", ()))
    return [name for name in ours if theirs.get(name, ours[name]) != ours[name]]


def _refusal(chapter: str, gpu: Gpu, present: bool) -> RooflabError | None:
    if gpu.arch in (*AMD_TARGETS, "sm_90") or (present and gpu.vendor == "nvidia"):
        return None
    return RooflabError(
        f"{chapter} does not cover the {gpu.name} ({gpu.arch}); choose a GPU on {', '.join(AMD_TARGETS)} or sm_90, "
        "or an NVIDIA GPU that is in this machine"
    )


class Chapter:
    """One run of a notebook: chooses the GPU and the mode, says so, and records tables of results.

    `gpu="auto"` is the GPU present, else `home`. `mode` is `auto` (time if that GPU is present), `measure` (fail if it
    is not) or `compile`. `parameters` are the notebook's others, for the stamp. A chapter that needs no compiler takes
    every GPU in the spec table with `any_gpu=True`.
    """

    gpu: Gpu
    device: Device | None  # None unless this run is timing.

    def __init__(
        self,
        name: str,
        gpu: object = "auto",
        mode: str = "auto",
        quick: object = False,
        *,
        home: str = "mi300x",
        parameters: Mapping[str, Any] | None = None,
        any_gpu: bool = False,
    ) -> None:
        self.name = name
        self.compiling = importlib.util.find_spec("triton") is not None
        self._notes: list[str] = []
        try:
            self.parameters = _convert_parameters({**(parameters or {}), "gpu": gpu, "mode": mode, "quick": quick})
            self._choose((self.parameters["gpu"] or "auto").strip(), self.parameters["mode"], home, any_gpu)
        except RooflabError as error:
            # Jupyter may go on with the later cells, which must not answer for the GPU chosen before.
            for earlier in [chapter for chapter in _started if chapter.name == name]:
                earlier.__dict__ = {"name": name, "_refused": str(error)}
            raise
        _started.add(self)
        self.quick: bool = self.parameters["quick"]
        self.measuring = self.device is not None
        self.label: str = self.device.label if self.device else self.gpu.id
        self.parameters |= {"gpu": self.gpu.id, "mode": "measure" if self.measuring else "compile"}
        self._remove_paths = path_remover()
        self._rows: list[Row] = []
        self._header = Result(name, self.label, self._plain(self.parameters), self._plain(self._stamp()), [])
        parse_result(self._header.as_dict(), f"the run of {name!r}")
        self._show(Table([], title=self._headline(any_gpu), notes=self._notes), self._header)

    def __getattr__(self, name: str) -> Any:
        if (refused := self.__dict__.get("_refused")) and not name.startswith("__"):
            raise RooflabError(f"the cell that starts this chapter failed: {refused}")
        raise AttributeError(f"a Chapter has no attribute {name!r}")

    @property
    def arch(self) -> Architecture:
        return self.gpu.architecture

    def _choose(self, name: str, mode: str, home: str, any_gpu: bool) -> None:
        machine = Machine() if mode == "compile" and name != "auto" else this_machine()
        device = next(iter(serving(name, machine)), None)
        if device and not any_gpu and (refusal := _refusal(self.name, product_of(device), present=True)):
            if name != "auto" or mode == "measure":
                raise refusal
            self._notes.append(f"The {device.name} in this machine is not on a target that this chapter covers.")
            device = None
        if mode == "measure" and device is None:
            raise absent(name, machine)
        self.gpu = product_of(device) if device else example_gpu(home if name == "auto" else name)
        if not device and not any_gpu and (refusal := _refusal(self.name, self.gpu, present=False)):
            raise refusal
        if machine.trouble and device is None:
            self._notes.append(f"Not timed: {machine.trouble}.")
        if not self.compiling and not any_gpu:
            advice = "Triton is not installed (see the manual's install page)"
            if mode == "measure":
                raise RooflabError(f"mode 'measure' cannot run: {advice}")
            self._notes.append(f"{advice}, so the tables show stored evidence.")
        self.device = device if mode != "compile" and (self.compiling or any_gpu) else None
        if self.device:
            import torch

            torch.cuda.set_device(self.device.index)

    def _stamp(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"arch": self.gpu.arch, **software_versions()}
        if self.device:
            facts |= {"device": self.device.name, "compute_units": self.device.compute_units}
        return stamp(facts)

    def _headline(self, any_gpu: bool) -> str:
        if self.measuring:
            mode = "measure mode: this GPU is present, and new timings are its own"
        elif any_gpu:
            mode = "from its specs and stored results: nothing is timed"
        elif self.compiling:
            mode = "compile mode: kernels are compiled for it, and nothing is timed"
        else:
            mode = "stored evidence only: nothing is compiled or timed"
        partition = f", as {self.label}" if self.label != self.gpu.id else ""
        return f"{self.gpu.name} ({self.gpu.arch}{partition}), {mode}{'; a quick run' if self.quick else ''}."

    def _plain(self, value: Any) -> Any:
        """`value` as JSON holds it, without this machine's paths."""
        if is_dataclass(value) and not isinstance(value, type | Gpu):
            value = asdict(value)
        if isinstance(value, Mapping):
            return {str(key): self._plain(item) for key, item in value.items()}
        if hasattr(value, "tolist"):  # numpy and torch
            return self._plain(value.tolist())
        if isinstance(value, list | tuple):
            return [self._plain(item) for item in value]
        return value if value is None or isinstance(value, int | float) else self._remove_paths(str(value))

    def _show(self, table: Table, result: Result, fold: str = "") -> None:
        # Which tunings a run uses is known only as its launches happen.
        result = replace(result, environment={**result.environment, "tunings": tunings_in_use()})
        shown = table._repr_html_()
        shown = f"<details><summary>{html.escape(fold)}</summary>{shown}</details>" if fold else shown
        display({"text/plain": repr(table), "text/html": shown, MIME_TYPE: result.as_dict()}, raw=True)

    def record(
        self,
        table: str,
        rows: Iterable[Mapping[str, Any]],
        key: Sequence[str],
        columns: Mapping[str, str] | None = None,
        title: str = "",
        notes: Sequence[str] = (),
        fold: str = "",
    ) -> None:
        """Show rows, and carry them in the cell's output. Stored rows among them are shown but not carried.

        `key` names the columns that tell the rows apart; "gpu" and "evidence" always count. With `fold`, the table
        is folded away under those words.
        """
        shown = [{"gpu": self.label, **self._plain(row)} for row in rows]
        own = [row for row in shown if not row.get("stored")]
        for row in own:
            if row.get("evidence") == "measured":
                if not self.measuring or row["gpu"] not in (self.label, self.gpu.id):
                    raise RooflabError(
                        f"table {table!r} has a measured row for {row['gpu']}, which this run is not timing"
                    )
                row["gpu"] = self.label
        keys = {table: [key] if isinstance(key, str) else list(key)}
        result = replace(self._header, rows=[jsonable({**row, "table": table}) for row in own], keys=keys)
        for row in result.rows:
            check_row(row, f"table {table!r} cannot be recorded")
        again = {result.identity(row) for row in result.rows}
        self._rows = [row for row in self._rows if result.identity(row) not in again] + list(result.rows)
        self._show(Table(shown, columns, title, notes), result, fold)

    def _stored(self, table: str) -> list[list[Row]]:
        """The stored rows of each run that has this table, the best run first."""
        runs = sorted(load_results(self.name), key=lambda run: run.rank, reverse=True)
        if self.compiling and (edited := _edited_kernels(self.name)):
            if any(row["table"] == table for run in runs for row in run.rows):
                display(
                    Table([], notes=[f"Stored results are left out: they predate your edit of {', '.join(edited)}."])
                )
            return []
        runs.sort(key=lambda run: (run.quick, run.triton != self._header.triton))
        return [
            [
                {"triton": run.triton, **row, "stored": True, "quick": run.quick, "date": run.date[:10]}
                for row in run.rows
                if row["table"] == table
            ]
            for run in runs
        ]

    def stored(self, table: str, every_triton: bool = False) -> list[Row]:
        """The stored rows of every GPU, each with "stored", "quick", "date" and "triton".

        A GPU's rows of one kind of evidence come from one run; with `every_triton`, from one run per Triton version.
        There are none once the reader has edited one of the chapter's kernels.
        """
        return _first_of_each(self._stored(table), ("gpu", "evidence", "triton")[: 3 if every_triton else 2])

    def evidence(self, table: str) -> list[Row]:
        """This run's rows, and stored ones for each GPU and kind of evidence that this run does not have."""
        own = [row for row in self._rows if row["table"] == table]
        return _first_of_each([own, *self._stored(table)], ("gpu", "evidence"))


def _first_of_each(runs: list[list[Row]], columns: Sequence[str]) -> list[Row]:
    """For each value of `columns`, the rows of the first run that has it."""
    owners: dict[str, int] = {}
    return [
        row
        for number, rows in enumerate(runs)
        for row in rows
        if owners.setdefault(repr([row[column] for column in columns]), number) == number
    ]

"""The account's entries for the records of launches."""

from collections.abc import Iterator, Sequence

from rooflab.checks.findings import Unchecked
from rooflab.checks.rules import Finding
from rooflab.isa.places import display_path
from rooflab.launch import Launch
from rooflab.verdict import Entry


def _at(line: Unchecked) -> str:
    return f"{display_path(line.place.file)}:{line.place.line}"


def is_empty(launch: Launch) -> bool:
    return launch.grid is not None and 0 in launch.grid and not launch.errors


def unfinished(launch: Launch) -> Entry | None:
    """If the emulator could not take the launch to its end, through no fault of the kernel's that it knows of."""
    for finding in launch.findings:
        if finding.rule == "unsupported-instruction":
            what = f"{launch.kernel} was not emulated: {finding.message}"
            return Entry("launch", "unchecked", what, "report it to rooflab, and deselect that launch meanwhile")
    for line in launch.observed.unchecked:
        if line.kind == "limit":
            remedy = "fix the loop if it is endless; otherwise use smaller sizes, or `emulate --no-limit`"
            return Entry("launch", "unchecked", f"{launch.kernel} was stopped at {_at(line)}: {line.message}", remedy)
    return None


def failure(finding: Finding) -> Entry:
    what = f"{finding.rule} at {display_path(finding.file)}:{finding.line}: {finding.message}"
    return Entry("finding", "failed", what, rule=finding.rule)


def launch_entries(launch: Launch, can_run: bool = True) -> Iterator[Entry]:
    """Whether it was examined, but not its findings. Unless it `can_run`, compiling is all that is asked of it."""
    if entry := unfinished(launch):
        yield entry
    elif launch.counters or not (can_run or launch.error or is_empty(launch)):
        yield Entry("launch", "checked")
    for line in launch.observed.unchecked:
        if line.kind == "possible":
            remedy = f"`rooflab emulate` can tell, and `--ignore {line.rule}` accepts it"
            yield Entry("launch", "unchecked", f"{launch.kernel} at {_at(line)}: {line.message}", remedy, line.rule)


def idle_kernels(launches: Sequence[Launch]) -> Iterator[Entry]:
    """For the launches with no program. An empty input explains one, and so does another that had programs."""
    ran = {(each.kernel, each.file) for each in launches if not is_empty(each)}
    for launch in filter(is_empty, launches):
        what = f"{launch.kernel} was launched with the grid {launch.grid}, so no wave executed"
        if launch.request.has_work and (launch.kernel, launch.file) not in ran:
            yield Entry("launch", "unchecked", what, "round the grid up with triton.cdiv, or use larger sizes")
        else:
            yield Entry("launch", "named", what)

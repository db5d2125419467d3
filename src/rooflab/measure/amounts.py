"""How much work launches do, and which of their code runs: what shows that an edit has skipped some."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rooflab.hardware import Gpu
from rooflab.isa.instructions import matrix_cycles
from rooflab.launch import Launch
from rooflab.predict.caches import traffic
from rooflab.predict.card import Card

Calls = Sequence[tuple[Launch, int]]
Amounts = Mapping[str, float]
# What a dry run finds is an estimate, which differs a little between two tilings.
ALL_THE_WORK = 0.95


def matrix_flops(launches: Calls) -> float:
    lines = ((line, calls) for launch, calls in launches for line in launch.observed.counters_by_line)
    return sum(line["flops"] * calls for line, calls in lines if line["instructions"]["matrix"])


def amounts_of(launches: Calls, gpu: Gpu) -> dict[str, float]:
    """The bytes that are `read` and `written`, each once, and those of the same tensors that stay `unread` and
    `unwritten`. What one launch writes and another reads is left out, since fusing them removes it.
    """
    moved: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    users: dict[int, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    sizes, card = dict[int, float](), Card.of(gpu)
    for number, (launch, calls) in enumerate(launches):
        if card and (work := launch.prediction.work):
            for stream, flow in zip(work.streams, traffic(work, card, False), strict=True):
                if (at := stream.allocation) is not None:
                    use, sizes[at] = "written" if stream.writes else "read", stream.allocation_bytes
                    moved[at][use] = min(sizes[at], moved[at][use] + flow.least * calls)
                    users[at][use].add(number)
    amounts = dict.fromkeys(("read", "written", "unread", "unwritten"), 0.0)
    for at, uses in moved.items():
        readers, writers = users[at]["read"], users[at]["written"]
        # A tensor that is updated in place is still an input, or an output.
        is_input = bool(readers) and min(readers) <= min(writers, default=len(launches))
        is_output = bool(writers) and max(writers) >= max(readers, default=0)
        for use in ["read"] * is_input + ["written"] * is_output:
            amounts[use] += uses[use]
            amounts[f"un{use}"] += sizes[at] - uses[use]
    return amounts


def skipped_data(new: Amounts, first: Amounts, spared: float = 0) -> str | None:
    """What `new` leaves out, if anything. `spared` is the bytes that torch's operators no longer move."""
    slack = 1 - ALL_THE_WORK
    for use, verb, whole in (("read", "read", first["read"]), ("written", "write", first["read"] + first["written"])):
        if new[use] + spared < first[use] - slack * whole:
            return f"{verb} {new[use] / first[use]:.0%} as much data"
        left = new[f"un{use}"]
        if new[use] < ALL_THE_WORK * first[use] and left - first[f"un{use}"] > slack * (new[use] + left):
            return f"{verb} only {new[use] / (new[use] + left):.0%} of their tensors"
    return None


def _parts(launch: Launch) -> Iterator[str]:
    yield launch.kernel
    for line in launch.observed.counters_by_line:
        if line["line"] and (line["read_bytes"] or line["write_bytes"] or line["instructions"]["matrix"]):
            yield f"{Path(line['file']).name}:{line['line']}"
    if launch.figures.matrix_instructions:
        dtypes = {matrix_cycles(each, launch.architecture)[1] for each in launch.instructions}
        yield from (f"a matrix product of {each} in {launch.kernel}" for each in sorted(dtypes - {""}))


def code_run(launches: Iterable[Launch]) -> dict[str, None]:
    """Names for the kernels that ran, their lines that load, store or multiply matrices, and those products' types."""
    return dict.fromkeys(part for launch in launches if launch.counters for part in _parts(launch))

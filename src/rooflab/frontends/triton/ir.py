"""Triton's IR as a graph of operations. It shows what the machine code no longer does: tiles, types and data flow."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from rooflab.frontends.triton.sources import Sources
from rooflab.isa.places import Place, unescape

_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_BINDING = re.compile(r"(%[\w.$-]+) = (%[\w.$-]+(?:#\d+)?)")
_TYPE = re.compile(r"(?:tensor<((?:\d+x)+))?(?:!tt\.ptr<)?(?:(?<=x)|\b)(b?f\d+\w*|i\d+)\b")
# These move or convert values, and compute nothing.
MOVES = (
    "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans", "tt.join", "tt.split", "tt.cat",
    "ttg.convert_layout", "arith.extf", "arith.truncf", "arith.extsi", "arith.extui", "arith.trunci", "merge",
)  # fmt: skip


@dataclass(eq=False, repr=False)
class Operation:
    """One line of IR, or one of two stand-ins: an `argument`, and a `merge` of the values that a branch or loop yields.

    `types` holds the element types that the line names, in order, and `shape` that of the last. `site` is the whole
    chain of inlined calls, with columns, which is the same at every stage of compiling.
    """

    name: str
    text: str = ""
    inputs: list["Operation"] = field(default_factory=list)
    types: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    site: tuple[tuple[str, str, str], ...] = ()
    place: Place | None = None
    in_loop: bool = False

    @property
    def bits(self) -> int:
        """Of one element in memory."""
        return max(8, int(re.findall(r"\d+", self.types[-1])[0]))

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def upstream(self, through: Callable[["Operation"], bool] = lambda _: True) -> list["Operation"]:
        """This and all that it is computed from, nearest first, looking behind only those for which `through` holds."""
        found, seen = [self], {self}
        for operation in found:
            fresh = [each for each in dict.fromkeys(operation.inputs) if each not in seen] if through(operation) else []
            found += fresh
            seen.update(fresh)
        return found


def lines_of(ir: str, sources: Sources) -> Iterator[tuple[list[str], Operation]]:
    """Each line of the module: the names of its results, and its operation, as yet without inputs."""
    aliases = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", ir, re.MULTILINE))

    def frames(location: str) -> Iterator[tuple[str, str, str]]:
        for file, line, column, alias in re.findall(r'"([^"]*)":(\d+):(\d+)|(#loc\d*)', location):
            yield from frames(aliases.get(alias, "")) if alias else [(file, line, column)]

    for line in ir.splitlines():
        if not line.startswith(" "):
            continue
        text, _, location = line.strip().rpartition(" loc(") if line.endswith(")") else (line.strip(), "", "")
        left, _, text = text.partition(" = ") if text.startswith("%") else ("", "", text)
        results = _VALUE.findall(left)
        if several := re.fullmatch(r"(\S+):(\d+)", left):
            results = [f"{several[1]}#{index}" for index in range(int(several[2]))]
        types = _TYPE.findall(text.partition(" : ")[2])
        shape = tuple(map(int, types[-1][0].split("x")[:-1])) if types else ()
        site = tuple(frames(location))
        place = sources.innermost(Place(unescape(file), int(row)) for file, row, _ in site)
        name = re.split(r"[\s(]", text)[0].strip('"')
        yield results, Operation(name, text, [], tuple(kind for _, kind in types), shape, site, place)


def parse(ir: str, sources: Sources) -> list[Operation]:
    """The operations of a TTIR or TTGIR module, in order."""
    values: dict[str, Operation] = {}
    # For each open region: the merges that a yield feeds, and whether it is in a loop.
    regions: list[tuple[list[Operation], bool]] = [([], False)]
    operations = []
    for results, operation in lines_of(ir, sources):
        name, text = operation.name, operation.text
        merges: list[Operation] = []
        if name == "tt.func" or name.startswith("^"):
            values |= {each: Operation("argument", each[1:]) for each in _VALUE.findall(text)}
        else:
            operation.inputs = [values[each] for each in _VALUE.findall(_BINDING.sub("", text)) if each in values]
            operation.in_loop = regions[-1][1]
            operations.append(operation)
        if name in ("scf.for", "scf.while"):
            bindings = _BINDING.findall(text)
            carried = {new: Operation("merge", inputs=[values.get(old, operation)]) for new, old in bindings}
            values |= carried
            merges = list(carried.values())[name == "scf.for" :]
            values |= dict.fromkeys(results, operation) | dict(zip(results, merges, strict=False))
        elif name == "scf.if":
            merges = [Operation("merge") for _ in results]
            values |= zip(results, merges, strict=True)
        elif name == "scf.yield":
            for merge, value in zip(regions[-1][0], operation.inputs, strict=False):
                merge.inputs.append(value)
        else:
            values |= dict.fromkeys(results, operation)
        if text.endswith("{") and not text.startswith("}"):
            regions.append((merges, regions[-1][1] or name in ("scf.for", "scf.while")))
        elif text.startswith("}") and not text.endswith("{") and len(regions) > 1:
            regions.pop()
    return operations


def named(operations: Iterable[Operation], *names: str) -> list[Operation]:
    return [operation for operation in operations if operation.name in names]


def number(operation: Operation, arguments: dict[str, object]) -> float | None:
    """The one value of a constant, or of an argument of this launch, in every element; None for anything else."""
    if operation.name == "argument":
        value = arguments.get(operation.text)
        return float(value) if isinstance(value, int | float) else None
    if operation.name == "arith.constant":
        literal = re.match(r"arith\.constant (?:dense<)?(-?\d+(?:\.\d*)?(?:[eE][-+]\d+)?)\b(?!x)", operation.text)
        return float(literal[1]) if literal else None
    if operation.name in (*MOVES[:-1], "arith.negf", "arith.sitofp") and len(operation.inputs) == 1:
        value = number(operation.inputs[0], arguments)
        return -value if value and operation.name == "arith.negf" else value
    return None


def strides(address: Operation) -> tuple[float, ...] | None:
    """How many elements apart neighbours lie on each axis: infinity for a run-time stride. None if it is not linear."""
    known: dict[Operation, tuple[float, ...] | None] = {}

    def of(operation: Operation) -> tuple[float, ...] | None:
        if operation not in known:
            known[operation] = None
            # A pointer that a loop advances keeps the strides that it started with.
            inputs = operation.inputs[: 1 if operation.name == "merge" else 2]
            known[operation] = step(operation, [of(each) for each in inputs])
        return known[operation]

    def step(operation: Operation, parts: list[tuple[float, ...] | None]) -> tuple[float, ...] | None:
        name, (first, second, *_) = operation.name, [*parts, None, None]
        if name == "tt.make_range":
            return (1,)
        if name in ("tt.splat", "arith.constant"):
            return (0,) * len(operation.shape)
        if first is None:
            return None
        if axis := name == "tt.expand_dims" and re.search(r"axis = (\d+)", operation.text):
            return (*first[: int(axis[1])], 0, *first[int(axis[1]) :])
        if name in ("tt.broadcast", "arith.extsi", "arith.extui", "arith.trunci", "tt.bitcast", "merge"):
            return first
        if second is None or len(first) != len(second):
            return None
        if name in ("arith.addi", "tt.addptr", "arith.subi"):
            sign = -1 if name == "arith.subi" else 1
            return tuple(a + b if math.inf in (a, b) else a + sign * b for a, b in zip(first, second, strict=True))
        if name == "arith.muli" and not (any(first) and any(second)):
            factor, scaled = number(operation.inputs[any(first)], {}), max(first, second, key=any)
            return tuple(each and (math.inf if factor is None else each * factor) for each in scaled)
        return first if not any(first + second) else None

    try:
        return of(address)
    except RecursionError:  # A long unrolled chain of additions.
        return None


class ForeignAssembly(Exception):
    """Inline assembly for the other vendor's GPUs."""

    def __init__(self, error_message: str, place: Place | None) -> None:
        super().__init__(error_message)
        self.error_message, self.place = error_message, place


def refuse_foreign_assembly(ttir: str, file: str, is_amd: bool) -> None:
    """LLVM must not see it: depending on its version it ends the process, or drops the code and carries on."""
    if "elementwise_inline_asm" not in ttir:
        return
    for _, operation in lines_of(ttir, Sources.of(file, ttir)):
        if found := re.search(r'elementwise_inline_asm "(.*?)" \{constraints = "(.*?)"', operation.text):
            code, kinds = " ".join(unescape(found[1]).split()), set(re.split(r"[,=&]", found[2]))
            is_ptx = kinds & set("fldh") or re.search(r"\.reg\b|\w\.(?:[busf]|bf)(?:8|16|32|64)|griddepcontrol", code)
            if is_ptx if is_amd else kinds & set("vsa"):
                whose = "NVIDIA's PTX" if is_amd else "for AMD"
                raise ForeignAssembly(f"the inline assembly `{code[:60]}` is {whose}", operation.place)

"""What a kernel's IR says of each tensor that it writes: how its values were rounded, and what ordered them."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rooflab.frontends.triton import ir
from rooflab.frontends.triton.ir import Operation
from rooflab.frontends.triton.sources import Sources

# How far two right results may lie apart, relative to their size, where values were rounded to a type on the way.
# fp32 gets 1,024 units in the last place, as long sums gather that much, and the narrow types a few.
_SLACK = {"f64": 2.0**-40, "f32": 2.0**-13, "bf16x3": 2.0**-12, "tf32": 2.0**-8, "f16": 2.0**-8, "bf16": 2.0**-5}
_SLACK_OF_FP8 = 2.0**-2
# Adding in a 16-bit type rounds at every step.
_ADDING, _FOR_ADDING = ("arith.addf", "tt.dot", "tt.atomic_rmw"), 4
# A term that is rounded before any sum is rounded alike by every configuration, unless the compiler fuses that step.
_FOR_TERMS = 1 / 8
_COMBINING = ("tt.reduce", "tt.scan", "tt.dot", "tt.dot_scaled")
_WRITES = re.compile(r"(?!\w+\.local_).*(store|atomic|scatter|descriptor_reduce)|tt\.call|.*inline_asm|tt\.extern")
_READS = re.compile(r"(?!\w+\.local_).*(load|atomic|descriptor_gather|global_to_local)")
_EXACT = (
    *(name for name in ir.MOVES if name != "arith.truncf"), "arith.constant", "arith.select", "arith.negf",
    "math.absf", "tt.bitcast", "tt.addptr", "tt.load", "tt.descriptor_load", "arith.cmpf",
)  # fmt: skip
_BY_SIZE = re.compile(r"arith\.cmpi [su][lg]")
_POINTER_ARGUMENT = re.compile(r"%([\w.$-]+): (?:tensor<[\dx]*)?!tt\.(?:ptr|tensordesc)")
_ANY = "*"  # In place of a parameter's name, for a pointer whose origin is not known.


@dataclass(frozen=True)
class Output:
    """`slack` is the relative difference that rounding on the way may make; 0 where no float is involved.

    `is_rounded` integers come from converting floats, and are `is_packed` if several share an element. An output that
    `follows_atomics` depends on the values that atomics returned, and so on the order in which programs ran.
    """

    slack: float = 0
    is_rounded: bool = False
    is_packed: bool = False
    follows_atomics: bool = False
    is_read_back: bool = False


def _parameter(argument: str, parameters: Iterable[str]) -> str:
    """The IR names the parts of a tuple or a descriptor by adding to the parameter's name."""
    fitting = (name for name in parameters if re.fullmatch(rf"{re.escape(name)}(\.\w+|_\d+)*", argument))
    return max(fitting, key=len, default=_ANY)


def _slack(operation: Operation, has_tf32: bool) -> float:
    kinds = [kind for kind in operation.types if "f" in kind]
    if not kinds or operation.name in _EXACT or operation.name.startswith(("scf.", "ttg.", "tt.make")):
        return 0
    kind = kinds[-1]
    if operation.name == "tt.fp_to_fp" and kinds[0].startswith("f8"):
        return 0
    if operation.name == "tt.dot" and kinds[0] == "f32":
        kind = "bf16x3" if "bf16x3" in operation.text else "tf32" if has_tf32 else kind
    slack = _SLACK.get(kind, _SLACK_OF_FP8)
    return slack * _FOR_ADDING if kind in ("f16", "bf16") and operation.name in _ADDING else slack


def _is_same_in_any_tile(operation: Operation) -> bool:
    """Whether it is computed from loaded values element by element, with no sum, loop or atomic on the way."""
    steps = operation.upstream(lambda each: not _READS.match(each.name))
    return not any(each.name in (*_COMBINING, "merge", "tt.call") or "atomic" in each.name for each in steps)


class Outputs:
    """Of one compiled kernel. A name is a parameter's, with or without an index into its tuple."""

    def __init__(self, text: str, parameters: tuple[str, ...], has_tf32: bool) -> None:
        operations = ir.parse(text, Sources("", ""))
        self._pointers = {name: _parameter(name, parameters) for name in _POINTER_ARGUMENT.findall(text)}
        self._has_tf32 = has_tf32
        self._writes = {each: self._targets(each) for each in operations if _WRITES.match(each.name)}
        self._reads = {each: self._targets(each) for each in operations if _READS.match(each.name)}
        self._used = {source for each in operations for source in each.inputs}
        self.written = set[str]().union(*self._writes.values())
        read = set[str]().union(*self._reads.values())
        self._operations = operations
        self.reads_an_output = bool(read & self.written) or _ANY in read | self.written

    @classmethod
    def of(cls, binary: Any, parameters: Iterable[str]) -> "Outputs":
        code = binary.asm
        text = code["ttir"] if "ttir" in code else code["ttgir"]  # Gluon starts at TTGIR.
        return _outputs(text, tuple(parameters), "amdgcn" in code and "xf32" in code["amdgcn"])

    def _targets(self, access: Operation) -> set[str]:
        """The parameters that an operation's pointers come from."""

        def carries_pointers(each: Operation) -> bool:
            is_typed = "!tt.ptr" in each.text or "tensordesc" in each.text or each.name == "merge"
            return each is access or (is_typed and not _READS.match(each.name) and each.name != "tt.int_to_ptr")

        found = access.upstream(carries_pointers)
        targets = {self._pointers[each.text] for each in ir.named(found, "argument") if each.text in self._pointers}
        return targets | ({_ANY} if ir.named(found, "tt.int_to_ptr", "tt.call") else set())

    @functools.cached_property
    def lengths(self) -> set[str]:
        """The parameters whose elements bound a loop, or go into an integer comparison by size, as a mask's do."""
        bounds = [each for each in self._operations if each.name == "scf.for" or _BY_SIZE.match(each.text)]
        sources = {each for bound in bounds for each in bound.upstream(lambda each: each not in self._reads)}
        return set[str]().union(*(self._reads[each] for each in sources if each in self._reads))

    def may_write(self, name: str) -> bool:
        return not self.written.isdisjoint((name.partition("[")[0], _ANY))

    def output(self, *views: str) -> Output:
        """Of the storage that these parameters are views of."""
        names = {_ANY, *(name.partition("[")[0] for name in views)}
        writes = [each for each, targets in self._writes.items() if targets & names]
        sources = {source for write in writes for source in write.upstream()[1:]}
        terms = {term for each in ir.named(sources, *_COMBINING) for term in each.upstream()}
        if any(self._reads.get(each, set()) & self.written for each in sources):  # Values pass through memory.
            terms = set()
            sources |= {source for write in self._writes for source in write.upstream()[1:]}
        # The last conversion is one step of the tensor's own dtype, which the comparison allows anyway.
        stored = (each.upstream(lambda each: each.name in _EXACT) for write in writes for each in write.inputs)
        last = {each for found in stored for each in ir.named(found, "arith.truncf", "tt.fp_to_fp")}
        rounding = (sources - last) | set(ir.named(writes, "tt.atomic_rmw"))
        has_floats = any("f" in kind for each in sources for kind in each.types)
        least = _SLACK["f64" if any("f64" in each.types for each in sources) else "f32"] * has_floats
        slacks = {each: _slack(each, self._has_tf32) for each in rounding}
        alike = {each for each in terms & rounding if slacks[each] > least and _is_same_in_any_tile(each)}
        return Output(
            max([least, *(slack * (_FOR_TERMS if each in alike else 1) for each, slack in slacks.items())]),
            is_rounded=bool(ir.named(sources, "arith.fptosi", "arith.fptoui", "tt.bitcast", "tt.fp_to_fp")),
            is_packed=bool(ir.named(sources, "arith.shli", "arith.ori", "tt.bitcast")),
            follows_atomics=any("atomic" in each.name for write in writes for each in write.upstream()[1:]),
            is_read_back=any(targets & names for each, targets in self._reads.items() if each in self._used),
        )


_outputs = functools.lru_cache(maxsize=256)(Outputs)

"""The text of a module of Triton's IR, as functions made of regions."""

import functools
import re
from dataclasses import dataclass, field

from rooflab.frontends.triton.ir import lines_of
from rooflab.frontends.triton.sources import Sources
from rooflab.isa.places import Place

_NAME = re.compile(r"%[\w.$-]+(?:#\d+)?")
_KIND = r"(!tt\.ptr<)?(?:(?<=x)|\b)(b?f\d+\w*|i\d+)\b"
_CALLEE = re.compile(r'@("[^"]*"|[^\s(]+)')
_PURE = ("arith.", "math.", "ub.")


@dataclass(eq=False)
class Statement:
    """One operation. `kind` and `shape` are those of the last type that it names, which is mostly its result's."""

    name: str
    text: str
    results: list[str]
    operands: list[str]
    kind: str
    shape: tuple[int, ...]
    place: Place | None
    regions: list["list[BasicBlock]"] = field(default_factory=list)

    def attribute(self, name: str) -> str | None:
        found = re.search(
            rf"\b{re.escape(name)} = (?:dense<\[?|array<i32: |\")?([\w, -]+?)(?: :|[\]>}}\"]|, \D|$)", self.text
        )
        return found[1] if found else None

    def numbers(self, name: str) -> list[int]:
        return [int(each) for each in re.findall(r"-?\d+", self.attribute(name) or "")]

    @functools.cached_property
    def callee(self) -> str:
        return _CALLEE.findall(self.text)[0]


@dataclass
class BasicBlock:
    """`parameters` has the name and the type of each."""

    label: str = ""
    parameters: list[tuple[str, str]] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)


def _kind(match: tuple[str, ...]) -> str:
    return "*" * bool(match[-2]) + match[-1]


def _parameters(text: str) -> list[tuple[str, str]]:
    return [(each[0], _kind(each)) for each in re.findall(rf"(%[\w.$-]+): (?:tensor<[\dx]*)?{_KIND}", text)]


def _without_unused(region: list[BasicBlock], used: set[str]) -> None:
    """Most of the front end's arithmetic serves checks for overflow that it then leaves out."""
    for block in reversed(region):
        kept = []
        for each in reversed(block.statements):
            if not each.name.startswith(_PURE) or not used.isdisjoint(each.results):
                kept.append(each)
                used.update(each.operands)
                for inner in reversed(each.regions):
                    _without_unused(inner, used)
        block.statements = kept[::-1]


@functools.lru_cache(maxsize=16)
def functions_of(text: str, sources: Sources) -> dict[str, list[BasicBlock]]:
    """The body of each, by name. The kernel is the one named ''."""
    functions: dict[str, list[BasicBlock]] = {}
    regions: list[list[BasicBlock]] = []
    for results, line in lines_of(text, sources):
        if line.name == "tt.func":
            name = "" if line.text.startswith("tt.func public") else _CALLEE.findall(line.text)[0]
            functions[name] = [BasicBlock(parameters=_parameters(line.text))]
            regions = [functions[name]]
        elif line.name.startswith("^"):
            block = BasicBlock(re.split(r"\W", line.name[1:])[0], _parameters(line.text))
            regions[-1][:] = [*(each for each in regions[-1] if each.statements), block]
        else:
            if line.text.startswith("}"):
                regions.pop()
                if regions and line.place:
                    regions[-1][-1].statements[-1].place = line.place
            else:
                kinds = re.findall(_KIND, line.text.partition(" : ")[2])
                operands = _NAME.findall(re.sub(r'"[^"]*"', "", line.text))
                kind = _kind(kinds[-1]) if kinds else "i1"
                statement = Statement(line.name, line.text, results, operands, kind, line.shape, line.place)
                regions[-1][-1].statements.append(statement)
            if line.text.endswith("{"):
                regions[-1][-1].statements[-1].regions.append(inner := [BasicBlock()])
                regions.append(inner)
    for body in functions.values():
        _without_unused(body, set())
    return functions

"""Triton as a front end of `examine`: its compiler's habits, its own rules, and advice in its words."""

import functools
import linecache
import math
import re
from collections.abc import Iterator
from types import MappingProxyType

from rooflab.checks.figures import Figures
from rooflab.checks.front_end import FrontEnd, Load
from rooflab.checks.rules import Fault
from rooflab.frontends.triton import ir, line_rules
from rooflab.frontends.triton.compiled import Compiled
from rooflab.frontends.triton.masked_loads import missing_others
from rooflab.isa.kernel import Kernel
from rooflab.isa.places import Place

FIXES = {
    "out-of-bounds": "mask the access, or correct its offsets; "
    "a mask must cover every axis that the block can overhang",
    "offset-overflow": "cast the index with `.to(tl.int64)` before it is multiplied by a stride or a size",
    "outside-view": "mask the access; if it is meant, pass the whole tensor",
    "race between waves": "put `tl.debug_barrier()` between the two, or keep the value in a variable",
    "race between workgroups": "give each program its own elements, or use an atomic or a second kernel",
    "race past a barrier": "put `tl.debug_barrier()` between the two: the barriers of a reduction order only LDS",
    "race without a release": 'signal with `sem="release"` or the default, and with the default `scope`; '
    "if it has those, use Triton 3.8 or later",
    "race without an acquire": 'wait with `sem="acquire"` or the default, and with the default `scope`; '
    "if it has those, put `tl.debug_barrier()` after the wait",
    "race between lanes": "mask all but one of the elements that share an address, or use an atomic",
    "lost update": "use `tl.atomic_add`",
    "race in LDS": "in Gluon, add the barrier; otherwise the compiler is at fault, so try another Triton",
    "missing-wait": "in inline assembly or Gluon, add the wait; "
    "otherwise the compiler is at fault, so try another Triton",
    "deadlock": "release every lock that is taken, and wait only for programs that have started: those with lower ids",
    "uninitialized": "write it first, as `torch.zeros` or `torch.full` does for a tensor, "
    "or mask the load to the part that was written",
    "bank-conflicts": "try other block sizes or another `num_warps`; in Gluon, pad or swizzle the shared layout",
    "uncoalesced": "let the block's last axis run along the tensor's contiguous one, or lay the tensor out that way",
    "small-grid": "use smaller tiles, split the reduction among programs, or batch more work into the launch",
}
_LOOP = re.compile(r"\s+(for|while)\b")
_ASSERTION = re.compile(r"device assertion failed: '(.*)', in .* at .*:(\d+)", re.DOTALL)


class TritonFrontEnd(FrontEnd):
    workgroup, buffer, block_size = "program", "tensor", "num_warps"
    how_to_give_values = (
        "give them in a small integer or boolean tensor that the script makes from real values and no kernel writes, "
        "such as torch.tensor(lengths).cuda()"
    )
    masked_offset, parking_address = 2**31, 2**31 - 1
    # A tile that is smaller than its workgroup is given to several waves. All of them load it and put it in LDS, and
    # only the first stores it to global memory.
    repeats_lds_stores = repeats_loads = True
    rules_not_run = ()

    def __init__(self, compiled: Compiled) -> None:
        self.compiled, self.triton, self._config = compiled, compiled.triton, compiled.config
        self._faults: list[Fault] | None = None
        stages, loads = (
            self._config.get("num_stages", 1),
            ir.named(compiled.operations, "tt.load", "tt.descriptor_load"),
        )
        fewer = f"lower num_stages from {stages}, or " if stages > 1 and any(each.in_loop for each in loads) else ""
        self.fixes = MappingProxyType({**FrontEnd.fixes, **FIXES, "lds-overflow": f"{fewer}halve a tile's side"})
        self.when_too_large = "it compiles, but the launch fails with OutOfResources"
        if compiled.autotuned:
            self.when_too_large = (
                "the autotuner compiles this configuration and then skips it; launched alone, it fails"
            )

    def faults(self, figures: Figures) -> Iterator[Fault]:
        if self._faults is None:
            compiled = self.compiled
            self._faults = [
                *line_rules.dots(compiled, figures.matrix_instructions),
                *line_rules.fp8_ranges(compiled),
                *line_rules.atomics(compiled),
                *missing_others(compiled.operations),
            ]
        return iter(self._faults)

    def loads(self, kernel: Kernel) -> Iterator[Load]:
        return iter(self._loads)

    @functools.cached_property
    def _loads(self) -> list[Load]:
        return list(line_rules.tile_loads(self.compiled))

    def waves(self, count: int) -> str:
        return f"num_warps={count}"

    def fewer_registers(self, more_waves: int | None, more_waves_have_more: bool) -> str:
        caps = [name for name in ("waves_per_eu", "maxnreg") if self._config.get(name)]
        fixes = ["shrink the tiles, with a loop or another grid axis for the rest"]
        if more_waves and (more_waves_have_more or caps):
            fixes.append(f"share them among more warps (num_warps={more_waves})")
        return "; or ".join([*fixes, *(f"drop {name}" for name in caps)])

    def occupancy_cap(self) -> tuple[str, str]:
        return f"waves_per_eu={self._config.get('waves_per_eu')}", "raise waves_per_eu, or leave it out"

    def loop_statement(self, place: Place) -> Place:
        """A loop's branch may carry a line of its body, or the line before the loop."""
        lines, indent = dict(enumerate(linecache.getlines(place.file), 1)), math.inf
        for number in range(place.line, 0, -1):
            text = lines.get(number, "")
            if text.strip() and (depth := len(text) - len(text.lstrip())) < indent:
                if _LOOP.match(text):
                    return Place(place.file, number)
                indent = depth
        for number in range(place.line + 1, len(lines) + 1):
            if _LOOP.match(lines[number]):
                return Place(place.file, number)
            if lines[number].strip() and len(lines[number]) - len(lines[number].lstrip()) <= indent:
                break
        return place

    def assertion(self, text: str) -> tuple[str, int | None]:
        named = _ASSERTION.search(text)
        return (named[1], int(named[2])) if named else (text, None)

"""HIP's words for the findings, and what a kernel's C++ signature says about its arguments."""

import functools
import re
from types import MappingProxyType
from typing import NamedTuple

from rooflab.checks.front_end import FrontEnd, LdsLayout
from rooflab.isa.kernel import Kernel, Parameter
from rooflab.profiles.labels import demangled, short_name

_FIXES = {
    "offset-overflow": "compute the index in `size_t`, from its first multiplication on",
    "race between waves": "put `__syncthreads()` between the two, or keep the value in a variable",
    "race between workgroups": "give each block its own elements, or use an atomic or a second kernel",
    "race past a barrier": "use `__syncthreads()`, which has the fences that a bare `s_barrier` lacks",
    "race without a release": "put `__threadfence()` between the data and the atomic that signals",
    "race without an acquire": "put `__threadfence()` between the atomic that waits and the loads",
    "race between lanes": "let only one thread store to each address",
    "uninitialized": "write it before it is read: `hipMalloc`, `__shared__` and local arrays start with old values",
    "lost update": "use `atomicAdd`",
    "race in LDS": "put `__syncthreads()` between the two, or let only one thread write",
    "lane-mask": "keep masks and ballots in `unsigned long long`, and shift `1ull`",
    "deadlock": "release every lock that is taken; a block may wait for another only in a cooperative launch",
    "bank-conflicts": "pad or swizzle the `__shared__` array",
    "uncoalesced": "let `threadIdx.x` run along the array's contiguous axis",
    "narrow-loads": "load 16 aligned bytes in each thread, such as a `float4`",
    "lds-overflow": "use less `__shared__` memory in each block",
    "small-grid": "give each block less work, or batch more work into the launch",
}
_ASSERTION = re.compile(r":(\d+): .*Device-side assertion `(.*)' failed", re.DOTALL)
_ELEMENTS = {
    1: "char|bool|std::byte", 2: "short|_Float16|half|__half|__hip_bfloat16|hip_bfloat16|__bf16",
    4: "int|float", 8: "long|long long|double",
}  # fmt: skip


class HipFrontEnd(FrontEnd):
    workgroup, buffer, block_size = "block", "buffer", "the block's size"
    fixes = MappingProxyType({**FrontEnd.fixes, **_FIXES})
    how_to_give_values = "copy them from the host into an allocation of at most 1 MiB that kernels take as `const`"

    def __init__(self, lanes: int, lds_layout: LdsLayout | None = None) -> None:
        self._lanes, self.lds_layout = lanes, lds_layout

    def waves(self, count: int) -> str:
        return f"a block of {count} waves" if count * self._lanes > 1024 else f"{count * self._lanes} threads"

    def fewer_registers(self, more_waves: int | None, more_waves_have_more: bool) -> str:
        return "keep fewer values live in each thread, or give the block's real size in `__launch_bounds__`"

    def occupancy_cap(self) -> tuple[str, str]:
        return "`amdgpu_waves_per_eu`", "raise its upper limit, or drop it"

    def assertion(self, text: str) -> tuple[str, int | None]:
        found = _ASSERTION.search(text)
        return (f"`{found[2]}`", int(found[1])) if found else (text or "it calls `abort()` or traps", None)


class Declared(NamedTuple):
    """A parameter. `type` is empty where the kernel's name is not mangled."""

    parameter: Parameter
    name: str
    type: str

    @property
    def is_const(self) -> bool:
        return self.type.endswith(" const*")

    @property
    def itemsize(self) -> int:
        """Of what it points to. For a type that is not known it is 1, so that findings count bytes."""
        pointee = re.sub(r"^(un)?signed | const| volatile|\*$", "", self.type)
        return next((size for size, names in _ELEMENTS.items() if re.fullmatch(names, pointee)), 1)


@functools.lru_cache(maxsize=256)
def signature_of(kernel: Kernel) -> tuple[str, list[Declared]]:
    """Its name for reports, and the parameters that a launch gives."""
    name, whole = short_name(kernel.name), demangled(kernel.name).replace("(anonymous namespace)::", "")
    listed, flat = whole.partition(f"{name}(")[2][:-1], None
    while listed != flat:  # Commas inside brackets do not part parameters.
        flat, listed = listed, re.sub(r"<[^<>]*>|\([^()]*\)", "", listed)
    given = [each for each in kernel.parameters if not each.kind.startswith("hidden_")]
    types = listed.split(", ") if listed.count(", ") + 1 == len(given) else [""] * len(given)
    names = [each.name or f"argument {number}" for number, each in enumerate(given, 1)]
    return name, [Declared(*each) for each in zip(given, names, types, strict=True)]

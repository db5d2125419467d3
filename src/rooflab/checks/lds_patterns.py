"""The bytes of LDS that an access touches. Workgroups and iterations mostly repeat them, so each is worked out once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from rooflab.checks import banks
from rooflab.emulator.accesses import Access
from rooflab.emulator.code import Code
from rooflab.emulator.dataflow import Dataflow
from rooflab.emulator.machine import Batch, Waves
from rooflab.emulator.registers import TRUE, bitset

_MOST_PATTERNS = 4096
# With more patterns than this since a barrier, a new one is first compared with their union.
_FEW = 64


@dataclass(eq=False)
class Pattern:
    """The bytes that one execution of an instruction touches in one workgroup, as a bit set for each wave.

    `shared` has those that several waves touch. It is empty if the front end vouches that they store the same values.
    """

    instruction: int
    kind: str
    by_wave: dict[int, int]
    everyone: int
    shared: int
    cycles: tuple[int, int]
    shares_addresses: bool  # whether two of its lanes store to the same one
    clashes: dict["Pattern", bool] = field(default_factory=dict)

    def clashes_with(self, earlier: "Pattern") -> bool:
        """Whether one wave touches bytes that another writes.

        Waves may store to the same bytes and then read them back. Such stores are judged by their values instead.
        """
        if (found := self.clashes.get(earlier)) is None:
            if self.kind == earlier.kind and (self.kind == "atomic" or self.instruction == earlier.instruction):
                found = False
            else:
                user, writer = (earlier, self) if earlier.kind == "read" else (self, earlier)
                shared = 0 if earlier.kind == "write" and self.kind != "atomic" else writer.shared
                found = any(
                    mine & (writer.everyone & ~writer.by_wave.get(n, 0) | shared) for n, mine in user.by_wave.items()
                )
            self.clashes[earlier] = found
        return found


class Patterns(dict[Pattern, int]):
    """Patterns of one kind, each with the workgroups that had it, as a bit set."""

    def __init__(self, items: Iterable[tuple[Pattern, int]] = ()) -> None:
        super().__init__(items)
        self._union: dict[int, int] = defaultdict(int)  # by wave
        self._unmerged = list(self)

    def add(self, pattern: Pattern, groups: int) -> None:
        if (had := self.get(pattern)) is None:
            self._unmerged.append(pattern)
        self[pattern] = (had or 0) | groups

    def near(self, pattern: Pattern) -> Iterable[tuple[Pattern, int]]:
        """Those that may share bytes with it in different waves. This keeps the cost from growing with the pairs."""
        if len(self) <= _FEW:
            return self.items()
        while self._unmerged:
            for wave, touched in self._unmerged.pop().by_wave.items():
                self._union[wave] |= touched
        theirs = self._union.items()
        meets = any(mine & touched for n, mine in pattern.by_wave.items() for m, touched in theirs if m != n)
        return self.items() if meets else ()

    def without(self, groups: int) -> "Patterns":
        return Patterns((pattern, left) for pattern, theirs in self.items() if (left := theirs & ~groups))


def patterns_of(waves: Waves, access: Access, compares_stores: bool) -> Iterator[tuple[Pattern, int, int | np.ndarray]]:
    """Each distinct pattern, with the workgroups that have it: as a bit set, and as a 1 or a 0 for each."""
    assert access.offsets is not None
    active = TRUE if access.active is None else access.active
    addresses = access.offsets if active is TRUE else np.where(active, access.offsets, -1)
    if len(addresses) == 1 or (addresses == addresses[:1]).all():
        yield _pattern(waves, access, compares_stores, addresses[0]), waves.group_members, 1
        return
    alike: dict[bytes, list[int]] = {}
    for n, each in enumerate(addresses):
        alike.setdefault(each.tobytes(), []).append(n)
    for rows in alike.values():
        pattern = _pattern(waves, access, compares_stores, addresses[rows[0]])
        yield pattern, as_bits(waves.batch, waves.groups[rows]), np.bincount(rows, minlength=len(addresses))


def _pattern(waves: Waves, access: Access, compares_stores: bool, addresses: np.ndarray) -> Pattern:
    known = waves.machine.code.memo.setdefault(("lds patterns", compares_stores), {})
    key = (access.instruction, waves.waves.tobytes(), addresses.tobytes())
    if (pattern := known.get(key)) is None:
        addresses = np.broadcast_to(addresses, waves.shape[1:])
        active = addresses >= 0
        first = int(addresses.min(where=active, initial=addresses.max()))
        touched = np.zeros((len(addresses), int(addresses.max()) - first + access.size), bool)
        touched[np.nonzero(active)[0][:, None], addresses[active][:, None] - first + np.arange(access.size)] = True
        by_wave = {int(wave): bitset(row) << max(first, 0) for wave, row in zip(waves.waves, touched, strict=True)}
        cycles = banks.cycles(waves.machine.code.architecture, addresses, active, access.size, access.kind != "read")
        if len(known) == _MOST_PATTERNS:
            known.clear()
        everyone, shared = 0, 0
        for mine in by_wave.values():
            everyone, shared = everyone | mine, shared | everyone & mine
        kind = "atomic" if access.instruction in _loads_for_swaps(waves.machine.code) else access.kind
        repeats = compares_stores and kind == "write" and len(np.unique(addresses[active])) < int(active.sum())
        pattern = Pattern(access.instruction, kind, by_wave, everyone, shared * compares_stores, cycles, repeats)
        known[key] = pattern
    return pattern


def _loads_for_swaps(code: Code) -> set[int]:
    """The LDS loads that give a compare-and-swap its expected value. They count as part of that atomic."""
    if "loads for swaps" not in code.memo:
        work = [index for index, each in enumerate(code.instructions) if each.name.startswith("ds_cmpst")]
        found = set[int]()
        while work:
            dataflow, index = Dataflow.of(code), work.pop()
            uses = dataflow.uses(index)[dataflow.steps[index].unit == "lds" :]  # A swap's first input is its address.
            writers = {writer for use in uses for writer in dataflow.definitions(use)} - found
            found |= writers
            work += [writer for writer in writers if "_mov_" in dataflow.steps[writer].name]
        code.memo["loads for swaps"] = {index for index in found if code.steps[index].decoded.effect == "load"}
    return code.memo["loads for swaps"]


def as_bits(batch: Batch, groups: np.ndarray) -> int:
    if len(groups) == batch.shape[0]:
        return batch.whole.group_members
    return sum(1 << group for group in groups.tolist())

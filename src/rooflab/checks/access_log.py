"""The accesses that a launch made to one allocation, as the check for races goes through them."""

from typing import NamedTuple

import numpy as np

from rooflab.checks.ordering import WAVE_BITS, WHO, workgroup_of
from rooflab.checks.visibility import Horizons
from rooflab.emulator.accesses import Access
from rooflab.emulator.memory import as_elements, picked


class Logged(NamedTuple):
    """One access of the workgroups `groups` of a batch. `tags` names it for each [workgroup, wave]."""

    access: Access
    tags: np.ndarray
    groups: np.ndarray
    horizons: Horizons

    def horizon(self, name: str, tags: np.ndarray) -> np.ndarray:
        """One of the Horizons, for the waves with these tags."""
        rows = np.searchsorted(workgroup_of(self.tags[:, 0, 0]), workgroup_of(tags))
        return getattr(self.horizons, name)[self.groups[rows], tags & (1 << WAVE_BITS) - 1]

    def cells(self, granule: int) -> np.ndarray:
        """Memory is divided into cells of `granule` bytes. These are each lane's, along a last axis."""
        assert self.access.offsets is not None
        first = (self.access.offsets >> granule.bit_length() - 1)[..., None]
        return first if self.access.size == granule else first + np.arange(self.access.size // granule)


class Lanes(NamedTuple):
    """A logged access, with an item for each cell of each active lane. `values` is None unless they are known."""

    logged: Logged
    cells: np.ndarray
    tags: np.ndarray
    values: np.ndarray | None

    @classmethod
    def of(cls, logged: Logged, granule: int, touched: np.ndarray | None) -> "Lanes":
        """Cells are numbered by their positions in `touched`, if that is given."""
        access, cells = logged.access, logged.cells(granule)
        arrays = [cells if touched is None else np.searchsorted(touched, cells), logged.tags[..., None]]
        if access.kind == "write" and access.data is not None:
            arrays.append(np.ascontiguousarray(as_elements(access.data, access.size))[..., None].view(f"V{granule}"))
        cells, tags, *values = picked(None if access.active is None else access.active[..., None], *arrays)
        return cls(logged, cells, tags, values[0] if values else None)


def without_reads_of_own_stores(accesses: list[Lanes]) -> list[Lanes]:
    """Leaves out the reads that cannot depend on the order of workgroups.

    Those are of a cell that the reader's workgroup has stored itself, and to which every workgroup stores one value.
    """
    stores = [each for each in accesses if each.logged.access.kind != "read"]
    cells, tags = (np.concatenate([getattr(each, name) for each in stores]) for name in ("cells", "tags"))
    changing = [each.cells for each in stores if each.logged.access.kind == "atomic"]
    if known := [each for each in stores if each.values is not None]:
        where, values = (np.concatenate([getattr(each, name) for each in known]) for name in ("cells", "values"))
        _, first, which = np.unique(where, return_index=True, return_inverse=True)
        changing.append(where[values != values[first][which]])
    is_steady = ~np.isin(cells, np.concatenate([cells[:0], *changing]))
    # Each workgroup's first store to each cell.
    keys, first = np.unique((cells << 32 - WAVE_BITS | workgroup_of(tags))[is_steady], return_index=True)
    if not len(keys):
        return accesses
    own_stores = tags[is_steady][first]

    def remaining(read: Lanes) -> Lanes:
        wanted = read.cells << 32 - WAVE_BITS | workgroup_of(read.tags)
        at = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        store = own_stores[at]
        is_seen = np.where(
            (store ^ read.tags) & WHO, store >> 32 < read.logged.horizon("visible", read.tags), store < read.tags
        )
        is_left = (keys[at] != wanted) | ~is_seen
        return read._replace(cells=read.cells[is_left], tags=read.tags[is_left])

    return [remaining(each) if each.logged.access.kind == "read" else each for each in accesses]

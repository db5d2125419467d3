"""What an LDS access costs. LDS serves a wave in groups of lanes, and each group takes a cycle for its busiest bank.

The groups are those measured in nod-ai/amd-shark-ai's docs/empirical-lds, and for CDNA4 in HipKittens too. None is
published for CDNA2, which is given CDNA3's.
"""

import functools

import numpy as np

from rooflab.hardware.architectures import Architecture

# In runs of four lanes.
_CROSSED = [(0, 5), (1, 4), (2, 7), (3, 6)]
_CROSSED_WIDE = [(0, 3, 5, 6), (1, 2, 4, 7)]


@functools.cache
def _lane_groups(architecture: Architecture, size: int, writes: bool) -> tuple[np.ndarray, int]:
    """The lanes of each group, and the banks that serve them."""
    banks = 32 if writes or size == 12 else architecture.lds_banks
    lanes = np.arange(architecture.wave_size)
    if size <= 8 or writes or architecture.generation == 12:
        return lanes.reshape(-1, min(len(lanes), banks // (1 if size <= 4 else 2 if size == 8 else 4))), banks
    runs = np.array(_CROSSED_WIDE if banks == 64 else _CROSSED)
    return lanes.reshape(-1, 8, 4)[:, runs].reshape(-1, 4 * runs.shape[1]), banks


def cycles(
    architecture: Architecture, addresses: np.ndarray, active: np.ndarray, size: int, writes: bool
) -> tuple[int, int]:
    """For [wave, lane] addresses: the cycles with no conflict, and those that conflicts add."""
    groups, banks = _lane_groups(architecture, size, writes)
    dwords = np.where(active[..., None], (addresses[..., None] >> 2) + np.arange(-(-size // 4)), -1)
    dwords = np.sort(dwords[:, groups].reshape(len(addresses) * len(groups), -1))
    distinct = (np.diff(dwords, prepend=-1) != 0) & (dwords >= 0)
    cells = np.arange(len(dwords))[:, None] * banks + dwords % banks
    busiest = np.bincount(cells[distinct], minlength=len(dwords) * banks).reshape(-1, banks).max(1)
    return int(np.count_nonzero(busiest)), int(np.maximum(busiest - 1, 0).sum())

"""Loads and stores of scratch: a lane's stack, which also holds its spilled registers."""

from collections.abc import Callable, Sequence

import numpy as np

from rooflab.emulator.accesses import Stray
from rooflab.emulator.instructions.addressing import Addresses
from rooflab.emulator.instructions.operands import Decoder
from rooflab.emulator.instructions.payload import Payload
from rooflab.emulator.machine import Waves
from rooflab.emulator.registers import ALL_BITS, KNOWN, SCRATCH, UNKNOWN, select

# With recursion, the runtime chooses the stack's size. It can be no more than this.
_MOST_DYNAMIC_BYTES = 2**18


def scratch_addresses(d: Decoder, texts: list[str], offset: int) -> Addresses:
    lane, wave = (d.source("0" if text == "off" else text, "u32") for text in texts)
    # A buffer instruction's scalar offset counts the bytes of a whole wave.
    scale = d.lanes if d.name.startswith("buffer") else 1
    return lambda waves: (lane(waves) + wave(waves) // scale + offset % 2**32, waves.active)


def _within_the_stack(
    waves: Waves,
    index: int,
    kind: str,
    addresses: np.ndarray,
    active: np.ndarray | None,
    size: int,
    keys: Sequence[int],
) -> tuple[np.ndarray, np.ndarray | None]:
    """Lanes that are off, or outside the stack, are given the address 0 and turned off."""
    metadata = waves.machine.code.kernel.metadata
    nbytes = (
        _MOST_DYNAMIC_BYTES
        if metadata.get("uses_dynamic_stack")
        else metadata.get("private_segment_fixed_size", _MOST_DYNAMIC_BYTES)
    )
    if addresses.size > 1 and active is not None:
        addresses = addresses * active
    if addresses.max() + size <= nbytes:
        return addresses, active
    outside = addresses.astype(np.int64) + size > nbytes
    if not (waves.machine.dry and waves.unknown(keys, active)):
        for observer in waves.machine.observers:
            observer.stray_in_scratch(
                waves, Stray(index, kind, addresses, outside if active is None else outside & active, size)
            )
    return addresses * ~outside, ~outside if active is None else active & ~outside


def _both(lanes: np.ndarray, active: np.ndarray | None) -> np.ndarray:
    return lanes if active is None else lanes & active


def _unaligned(waves: Waves, kind: str, address: int, payload: Payload, lanes: np.ndarray | None) -> np.ndarray:
    """Makes an access that starts inside a dword, and gives what it loads. A dry run forgets the dwords it writes."""
    keys = range(SCRATCH + address // 4, SCRATCH + (address + payload.size + 3) // 4)
    within, held = slice(address % 4, address % 4 + payload.size), np.ascontiguousarray(waves.dwords(keys))
    loaded = np.zeros((*held.shape[:-1], len(payload.keys)), np.uint32)
    loaded.view(np.uint8)[..., : payload.size] = held.view(np.uint8)[..., within]
    if kind != "read":
        stored = np.ascontiguousarray(payload.take(waves))
        new = np.broadcast_to(held, (*np.broadcast_shapes(held.shape[:-1], stored.shape[:-1]), len(keys))).copy()
        new.view(np.uint8)[..., within] = stored.view(np.uint8)[..., : payload.size]
        waves.set_dwords(keys, new, lanes)
        for key in keys if waves.machine.dry else ():
            waves.mark(key, ALL_BITS, UNKNOWN)
    return loaded


def scratch_access(
    index: int, kind: str, locations: Addresses, address_keys: Sequence[int], payload: Payload
) -> Callable[[Waves], None]:
    """Each dword of a lane's scratch is kept as one more register."""
    count, narrow = len(payload.keys), (1 << 8 * min(payload.size, 4)) - 1

    def run(waves: Waves) -> None:
        addresses, active = _within_the_stack(waves, index, kind, *locations(waves), payload.size, address_keys)
        file, dry = waves.registers, waves.machine.dry
        loaded, unknown = np.zeros((1, 1, 1, count), np.uint32), KNOWN
        for address in np.unique(addresses).tolist():
            mine = None if addresses.size == 1 else addresses == address
            if address % min(payload.size, 4):
                dwords = _unaligned(waves, kind, address, payload, active if mine is None else _both(mine, active))
                loaded = dwords if mine is None else loaded | dwords * mine[..., None]
                unknown = UNKNOWN
                continue
            keys, shift = range(SCRATCH + address // 4, SCRATCH + address // 4 + count), address % 4 * 8
            if kind == "read":
                dwords = waves.dwords(keys) if payload.size >= 4 else waves.dwords(keys) >> shift & narrow
                loaded = dwords if mine is None else loaded | dwords * mine[..., None]
                unknown = UNKNOWN if dry and waves.unknown(keys, active) else unknown
                continue
            dwords = payload.take(waves)
            if payload.size < 4:
                dwords = waves.dwords(keys) & (ALL_BITS ^ narrow << shift) | (dwords & narrow) << shift
            waves.set_dwords(keys, dwords, active if mine is None else _both(mine, active))
            for key, source in zip(keys, payload.keys, strict=True) if dry else ():
                waves.mark(key, narrow << shift, select(mine, file[~source], file[~key]) if not shift else UNKNOWN)
        if kind == "read":
            payload.give(waves, loaded, UNKNOWN if dry and waves.unknown(address_keys, active) else unknown)
            if (
                dry
                and addresses.size == 1
                and payload.size >= 4
                and not addresses.item() % 4
                and not waves.unknown(address_keys)
            ):
                for key, source in zip(payload.keys, keys, strict=True):
                    waves.mark(key, ALL_BITS, file[~source])

    return run

"""Reads, writes and atomics on LDS."""

import re

import numpy as np

from rooflab.emulator.accesses import Access, Stray
from rooflab.emulator.instructions.atomics import Atomic
from rooflab.emulator.instructions.operands import Decoder
from rooflab.emulator.instructions.payload import Payload
from rooflab.emulator.machine import Waves
from rooflab.emulator.stops import Unsupported


def announce(waves: Waves, access: Access) -> Access:
    """Shows the access to the observers, and returns it without the lanes that are out of range."""
    addresses, active, lds, observers = access.offsets, access.active, waves.batch.lds, waves.machine.observers
    if addresses is not None and addresses.max() > lds.nbytes - access.size:
        # The compiler may widen a read at the very end.
        outside = addresses > (lds.zeros if access.kind == "read" else lds.nbytes) - access.size
        if (lanes := outside if active is None else outside & active).any():
            for observer in observers:
                observer.stray_in_lds(waves, Stray(access.instruction, access.kind, addresses, lanes, access.size))
        active = ~outside if active is None else active & ~outside
        access = access._replace(offsets=np.where(outside, lds.zeros, addresses), active=active)
    for observer in observers:
        observer.lds(waves, access)
    return access


def update(waves: Waves, access: Access, atomic: Atomic, operands: list[np.ndarray]) -> np.ndarray | None:
    """The old values, which a dry run does not know."""
    lds, access = waves.batch.lds, announce(waves, access)
    if lds.dry:
        lds.write(waves.groups, access)
        return None
    assert access.offsets is not None
    positions = np.broadcast_to(lds.positions(waves.groups, access.offsets), waves.shape)
    return atomic.apply(lds.data, positions, access.active, operands, access.coherent, waves.machine.lane_order)[0]


def transposed(dwords: np.ndarray, bits: int) -> np.ndarray:
    """Transposes within each sixteen lanes: their elements form rows of sixteen, and each lane gets one column."""
    if bits >= 8:
        each = np.ascontiguousarray(dwords).view(f"u{bits // 8}")[..., None]
    else:
        each = np.unpackbits(np.ascontiguousarray(dwords).view(np.uint8), -1, bitorder="little")
    tiles = each.reshape(*dwords.shape[:2], dwords.shape[2] // 16, -1, 16, 1 if bits >= 8 else bits)
    dealt = np.ascontiguousarray(tiles.swapaxes(3, 4)).reshape(*dwords.shape[:3], -1)
    return (dealt if bits >= 8 else np.packbits(dealt, -1, "little")).view(np.uint32)


def decode(d: Decoder) -> None:
    d.step.tracks_unknowns = True
    match = re.fullmatch(r"ds_(read|load|write|store)(2|_2addr)?(st64|_stride64)?_(\w+?)(?:_tr_b(\d+))?", d.name)
    if pair := re.fullmatch(r"ds_(?:wrxchg2|storexchg_2addr)(st64|_stride64)?_rtn_(b32|b64)", d.name):
        _decode_exchanges(d, Atomic.named("swap_" + pair[2]), 64 if pair[1] else 1)
        return
    if not match:
        _decode_atomic(d)
        return
    reads, payload, index = match[1] in ("read", "load"), Payload.named(match[4], d.step.decoded.bits), d.step.index
    unit = payload.size * (64 if match[3] else 1)
    offsets = [unit * d.number(f"offset{n}") for n in (0, 1)] if match[2] else [d.number("offset")]
    address_keys = d.reading(d.operands[reads])
    if reads:
        payload = payload.loaded_to(d, d.operands[0])
        keys, count = payload.keys, len(payload.keys) // len(offsets)
        payloads = [payload._replace(keys=keys[n * count : (n + 1) * count]) for n in range(len(offsets))]
    else:
        payloads, d.step.writes_lds = [payload.stored_from(d, text) for text in d.operands[1:]], True
    transposes = int(match[5] or 0)

    def run(waves: Waves) -> None:
        dry, lds, base = waves.machine.dry, waves.batch.lds, waves.registers[address_keys[0]]
        known = not (dry and waves.unknown(address_keys, waves.active))
        for offset, each in zip(offsets, payloads, strict=True):
            addresses = waves.by_lane((base + offset).astype(np.int64)) if known else None
            if reads:
                access = announce(waves, Access(index, "read", None, addresses, waves.active, each.size))
                dwords, unknown = lds.read(waves.groups, access)
                if transposes and dwords is not None:
                    dwords = None if unknown.any() else transposed(dwords, transposes)
                each.give(waves, dwords, unknown)
            else:
                data = None if dry and each.is_unknown(waves) else each.take(waves)
                access = announce(waves, Access(index, "write", None, addresses, waves.active, each.size, data))
                lds.write(waves.groups, access)

    d.step.run = run


def _decode_exchanges(d: Decoder, swap: Atomic, stride: int) -> None:
    """Two exchanges, at two offsets from one address."""
    payload, index, address_keys = Payload(swap.dtype.itemsize), d.step.index, d.reading(d.operands[1])
    offsets = [payload.size * stride * d.number(f"offset{n}") for n in (0, 1)]
    values = [payload.stored_from(d, text) for text in d.operands[2:]]
    keys, d.step.writes_lds = payload.loaded_to(d, d.operands[0]).keys, True
    results = [payload._replace(keys=half) for half in (keys[: len(keys) // 2], keys[len(keys) // 2 :])]

    def run(waves: Waves) -> None:
        known = not (waves.machine.dry and waves.unknown(address_keys, waves.active))
        base, given = waves.registers[address_keys[0]], [each.take(waves) for each in values]
        for offset, value, result in zip(offsets, given, results, strict=True):
            addresses = waves.by_lane((base + offset).astype(np.int64)) if known else None
            access = Access(index, "atomic", None, addresses, waves.active, payload.size, coherent=True)
            result.give(waves, update(waves, access, swap, [value]))

    d.step.run = run


def _decode_atomic(d: Decoder) -> None:
    returns, index, offset = d.step.decoded.returns, d.step.index, d.number("offset")
    atomic = Atomic.named(d.name.removeprefix("ds_").replace("_rtn", ""))
    payload = Payload(atomic.dtype.itemsize)
    address_keys = d.reading(d.operands[returns])
    operands = [payload.stored_from(d, text) for text in d.operands[returns + 1 :]]
    if len(operands) != 1 + (atomic.name == "cmpswap"):
        raise Unsupported("it has the wrong number of operands")
    if "cmpst_" in d.name:
        operands.reverse()
    result = payload.loaded_to(d, d.operands[0]) if returns else None
    d.step.writes_lds = True

    def run(waves: Waves) -> None:
        known = not (waves.machine.dry and waves.unknown(address_keys, waves.active))
        addresses = waves.by_lane((waves.registers[address_keys[0]] + offset).astype(np.int64)) if known else None
        access = Access(index, "atomic", None, addresses, waves.active, payload.size, coherent=returns)
        found = update(waves, access, atomic, [each.take(waves) for each in operands])
        if result:
            result.give(waves, found)

    d.step.run = run

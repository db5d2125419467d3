"""LDS: each workgroup's own memory, and the instructions that use it."""

import re

import numpy as np

from rooflab.emulator.atomics import Atomic
from rooflab.emulator.events import Access
from rooflab.emulator.memory import gather, scatter
from rooflab.emulator.operands import Decoder, Unsupported
from rooflab.emulator.payload import Payload
from rooflab.emulator.waves import ALL_BITS, KNOWN, UNKNOWN, Waves


class Lds:
    """In a dry run, `unknown` marks the bytes that depend on loaded data. It is None while all do."""

    def __init__(self, groups: int, nbytes: int, dry: bool) -> None:
        self.nbytes, self.dry = nbytes, dry
        # Past each workgroup's bytes are sixteen zeros, which is what a read out of range gives.
        self._zeros = -(-nbytes // 16) * 16
        self._stride = self._zeros + 16
        self.data = np.zeros(groups * self._stride, np.uint8)
        self.unknown: np.ndarray | None = None

    def forget(self) -> None:
        self.unknown = None

    def _announce(self, waves: Waves, access: Access) -> Access:
        """The access with its addresses brought within range, once the observers have seen it."""
        addresses, active = access.offsets, access.active
        if addresses is not None and addresses.max() > self.nbytes - access.size:
            # The compiler may widen a read at the very end.
            outside = addresses > (self._zeros if access.kind == "read" else self.nbytes) - access.size
            if access.kind != "read" and (outside if active is None else outside & active).any():
                message = f"a wave writes past the {self.nbytes:,} bytes of LDS that its workgroup has"
                waves.machine.fault("out-of-bounds", access.instruction, message)
            active = ~outside if active is None else active & ~outside
            access = access._replace(offsets=np.where(outside, self._zeros, addresses), active=active)
        for observer in waves.machine.observers:
            observer.lds(waves, access)
        return access

    def _offsets(self, waves: Waves, addresses: np.ndarray) -> np.ndarray:
        return waves.groups[:, None, None] * self._stride + addresses

    def read(self, waves: Waves, access: Access) -> tuple[np.ndarray | None, np.ndarray]:
        """The dwords, if any is known, and the lanes whose are not."""
        access = self._announce(waves, access)
        if access.offsets is None or (self.dry and self.unknown is None):
            return None, UNKNOWN
        offsets, unknown = self._offsets(waves, access.offsets), KNOWN
        if self.unknown is not None:
            lanes = gather(self.unknown, offsets, access.size).any(-1)
            if lanes.all():
                return None, UNKNOWN
            unknown = np.multiply(lanes, ALL_BITS, dtype=np.uint32)
        return gather(self.data, offsets, access.size), unknown

    def write(self, waves: Waves, access: Access) -> None:
        access = self._announce(waves, access)
        if access.offsets is None:
            self.forget()
        elif access.data is not None or self.unknown is not None:
            offsets = self._offsets(waves, access.offsets)
            if access.data is not None:
                scatter(self.data, offsets, access.data, access.size, access.active)
            if self.dry:
                self.unknown = np.ones_like(self.data) if self.unknown is None else self.unknown
                marks = np.full((1, 1, 1, -(-access.size // 4)), 0x01010101 * (access.data is None), np.uint32)
                scatter(self.unknown, offsets, marks, access.size, access.active)

    def update(self, waves: Waves, access: Access, atomic: Atomic, operands: list[np.ndarray]) -> np.ndarray | None:
        if self.dry:
            self.write(waves, access)
            return None
        access = self._announce(waves, access)
        assert access.offsets is not None
        offsets = np.broadcast_to(self._offsets(waves, access.offsets), waves.shape)
        return atomic.apply(self.data, offsets, access.active, operands, access.coherent)[0]


def _transposed(dwords: np.ndarray, bits: int) -> np.ndarray:
    """Each sixteen lanes' elements, taken as rows of sixteen, are dealt out by column."""
    if bits >= 8:
        each = np.ascontiguousarray(dwords).view(f"u{bits // 8}")[..., None]
    else:
        each = np.unpackbits(np.ascontiguousarray(dwords).view(np.uint8), -1, bitorder="little")
    tiles = each.reshape(*dwords.shape[:2], dwords.shape[2] // 16, -1, 16, 1 if bits >= 8 else bits)
    dealt = np.ascontiguousarray(tiles.swapaxes(3, 4)).reshape(*dwords.shape[:3], -1)
    return (dealt if bits >= 8 else np.packbits(dealt, -1, "little")).view(np.uint32)


def decode(d: Decoder) -> None:
    d.step.unit, d.step.queue, d.step.tracks_unknowns = "lds", "ds", True
    match = re.fullmatch(r"ds_(read|load|write|store)(2|_2addr)?(st64|_stride64)?_(\w+?)(?:_tr_b(\d+))?", d.name)
    if not match:
        _decode_atomic(d)
        return
    reads, payload, index = match[1] in ("read", "load"), Payload.named(match[4]), d.step.index
    unit = payload.size * (64 if match[3] else 1)
    offsets = [unit * d.number(f"offset{n}") for n in (0, 1)] if match[2] else [d.number("offset")]
    address_keys = d.reading(d.operands[reads])
    if reads:
        keys = payload.loaded_to(d, d.operands[0]).keys
        count = len(keys) // len(offsets)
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
                dwords, unknown = lds.read(waves, Access(index, "read", None, addresses, waves.active, each.size))
                if transposes and dwords is not None:
                    dwords = None if unknown.any() else _transposed(dwords, transposes)
                each.give(waves, dwords, unknown)
            else:
                data = None if dry and each.is_unknown(waves) else each.take(waves)
                lds.write(waves, Access(index, "write", None, addresses, waves.active, each.size, data))

    d.step.run = run


def _decode_atomic(d: Decoder) -> None:
    returns, index, offset = "_rtn" in d.name, d.step.index, d.number("offset")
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
        found = waves.batch.lds.update(waves, access, atomic, [each.take(waves) for each in operands])
        if result:
            result.give(waves, found)

    d.step.run = run

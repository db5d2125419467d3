"""Loads, stores and atomics on global memory: scalar, flat, global and buffer instructions."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rooflab.emulator.accesses import Access
from rooflab.emulator.heap import use_heap
from rooflab.emulator.instructions import lds
from rooflab.emulator.instructions.addressing import Addresses, Located, buffer_addresses, flat_addresses, locate
from rooflab.emulator.instructions.atomics import Atomic
from rooflab.emulator.instructions.generic import GenericAccess
from rooflab.emulator.instructions.operands import Decoder, registers
from rooflab.emulator.instructions.payload import Payload
from rooflab.emulator.instructions.scratch import scratch_access, scratch_addresses
from rooflab.emulator.machine import Waves
from rooflab.emulator.memory import HOSTCALL, SLOT_BITS, Allocation, gather, scatter
from rooflab.emulator.registers import ALL_BITS, M0, TRUE, UNKNOWN
from rooflab.emulator.start import SCRATCH_DESCRIPTOR
from rooflab.emulator.stops import Trapped, Unsupported


class _Site(NamedTuple):
    """A memory instruction. `addresses` gives each lane's, and the lanes that take part; it reads `address_keys`."""

    instruction: int
    kind: str
    size: int
    addresses: Addresses
    address_keys: list[int]
    coherent: bool
    scalar: bool = False
    slack: int = 0  # the bytes by which the compiler may have widened it past its allocation's end

    def accesses(self, waves: Waves, data: np.ndarray | None = None) -> list[Access]:
        """One for each allocation that it reaches."""
        machine, active = waves.machine, None if self.scalar else waves.active
        if machine.steering and waves.unknown(self.address_keys, active):
            machine.steering.unknown_address(self.instruction)
            self._show_known_lanes(waves)
            return [self._access(None, None, active, 0, data)]
        return [self._access(*each, data) for each in self._located(waves)]

    def _located(self, waves: Waves) -> list[Located]:
        return locate(waves, self.instruction, self.kind, *self.addresses(waves), self.size - self.slack)

    def _access(
        self, allocation: Allocation | None, offsets: np.ndarray | None, active: np.ndarray | None, cut: int,
        data: np.ndarray | None = None,
    ) -> Access:  # fmt: skip
        size, data = self.size - cut, data[..., : -cut // 4] if cut and data is not None else data
        return Access(
            self.instruction, self.kind, allocation, offsets, active, size, data, self.coherent, self.scalar,
            None, self.slack,
        )  # fmt: skip

    def _show_known_lanes(self, waves: Waves) -> None:
        marks = [waves.registers[~key] for key in self.address_keys]
        if self.scalar or any(each is UNKNOWN for each in marks):
            return
        before, known = waves.active, functools.reduce(np.bitwise_or, marks) == 0
        waves.active = known if before is None else known & before
        for located in self._located(waves):
            for observer in waves.machine.observers:
                observer.partly_known(waves, self._access(*located))
        waves.active = before

    def check(self, waves: Waves) -> None:
        """Makes the access, but moves no data."""
        for access in self.accesses(waves):
            _announce(waves, access)

    def padded(self, data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return np.pad(data, (0, self.slack)) if self.slack and offsets.max() + self.size > len(data) else data

    def read(self, waves: Waves) -> np.ndarray | None:
        """A lane that takes no part reads 0. None if a dry run does not know what is read."""
        machine, result = waves.machine, None
        for access in [_announce(waves, each) for each in self.accesses(waves)]:
            if (data := machine.contents(access.allocation)) is None or access.offsets is None:
                if machine.steering and (access.offsets is None or access.offsets.shape[2] > 1):
                    machine.steering.unknown_load(self.instruction)
                return None
            dwords = gather(self.padded(data, access.offsets), access.offsets, access.size)
            if access.size < self.size:
                dwords = np.pad(dwords, [(0, 0)] * 3 + [(0, (self.size - access.size) // 4)])
            if access.active is not None and access.active is not waves.active:
                dwords = dwords * access.active[..., None]
            result = dwords if result is None else result | dwords
        if result is None and (not machine.dry or machine.contents(self._nearest(waves)) is not None):
            return np.zeros((1, 1, 1, -(-self.size // 4)), np.uint32)
        return result

    def _nearest(self, waves: Waves) -> Allocation | None:
        """The allocation that the first lane points at or near, even if it is masked."""
        return waves.machine.slots.get(int(self.addresses(waves)[0].flat[0]) >> SLOT_BITS)


def _announce(waves: Waves, access: Access) -> Access:
    if access.kind != "read" and access.allocation and access.allocation.slots:
        waves.machine.written.add(access.allocation)
    if access.coherent and access.kind != "write" and access.offsets is not None:
        waves.machine.polled = int(access.offsets.sum())
    for observer in waves.machine.observers:
        observer.access(waves, access)
    return access


def _is_coherent(d: Decoder, atomic: bool) -> bool:
    """Removes the modifiers of the cache policy, which change no value. An atomic is coherent if it returns."""
    flags = {name for name in ("glc", "slc", "dlc", "sc0", "sc1", "nt", "scc", "nv") if d.flag(name)}
    _, scope = d.modifiers.pop("th", ""), d.modifiers.pop("scope", "")
    if atomic:
        return d.step.decoded.returns
    return bool(flags & {"glc", "sc1"}) or scope in ("SCOPE_DEV", "SCOPE_SYS")


def decode(d: Decoder) -> None:
    match = re.fullmatch(r"(s|global|flat|buffer|scratch)_(load|store|atomic)_(lds_)?(\w+)", d.name)
    if not match or d.name.startswith("scratch_atomic"):
        raise Unsupported("it is not among the instructions that rooflab knows")
    space, kind = match[1], {"load": "read", "store": "write"}.get(match[2], "atomic")
    atomic = Atomic.named(match[4]) if kind == "atomic" else None
    payload = Payload(atomic.dtype.itemsize) if atomic else Payload.named(match[4], d.step.decoded.bits)
    to_lds, coherent = bool(match[3]) or d.flag("lds"), _is_coherent(d, bool(atomic))
    returns = d.step.decoded.returns
    d.step.tracks_unknowns = True
    if space == "s":
        _decode_scalar(d, kind, payload, atomic, coherent)
        return
    texts = d.operands + ["off"] * (space == "flat")
    if space == "buffer":
        target = source = "" if to_lds else texts.pop(0)
    else:
        target = texts.pop(0) if returns and not to_lds else ""
        source = texts.pop(1) if kind != "read" else ""
    offset = int(d.modifiers.get("offset", "0"), 0)
    if space == "buffer":
        addresses = buffer_addresses(d, texts[0], texts[1], texts[2], kind, payload.size)
    else:
        addresses = flat_addresses(d, *texts) if space != "scratch" else scratch_addresses(d, texts, d.number("offset"))
    keys = d.keys_read()
    site = _Site(d.step.index, kind, payload.size, addresses, keys, coherent)
    if kind != "write" and d.step.index in d.code.word_atomics:
        # The load that starts a compare-and-swap loop is part of the atomic.
        site = site._replace(slack=3 * (payload.size == 4), coherent=coherent or kind == "read")
    d.step.address, d.step.check, d.step.coherent = keys, site.check, site.coherent and kind != "write"
    if atomic:
        d.step.run = _atomic(d, site, atomic, source, target if returns else "")
    elif to_lds:
        d.step.run = _load_to_lds(d, site, offset)
    else:
        payload = payload.loaded_to(d, target) if returns else payload.stored_from(d, source)
        run = (lambda waves: payload.give(waves, site.read(waves))) if returns else _store(site, payload)
        if space == "scratch":
            run = scratch_access(site.instruction, kind, addresses, keys, payload)
        elif space == "buffer" and d.architecture.family == "CDNA2":
            spill = scratch_access(site.instruction, kind, scratch_addresses(d, texts[::2], offset), keys, payload)
            run = _either(registers(texts[1])[3], spill, run)
        d.step.run = run
    if space == "flat" and d.code.has_generic_pointers:
        count, given = payload.size // 4, registers(source)
        operands = (
            tuple(Payload(payload.size, given[at : at + count]) for at in range(0, len(given), count)) if atomic else ()
        )
        payload = payload._replace(keys=registers(target)[:count]) if atomic else payload
        d.step.run = GenericAccess(site.instruction, kind, addresses, keys, payload, atomic, operands).around(
            d.step.run
        )


def _either(key: int, spill: Callable[[Waves], None], other: Callable[[Waves], None]) -> Callable[[Waves], None]:
    return lambda waves: (spill if waves.registers[key].flat[0] == SCRATCH_DESCRIPTOR else other)(waves)


def _store(site: _Site, payload: Payload) -> Callable[[Waves], None]:
    def run(waves: Waves) -> None:
        data = None if waves.machine.dry and payload.is_unknown(waves) else payload.take(waves)
        for access in site.accesses(waves, data):
            _announce(waves, access)
            if (contents := waves.machine.contents(access.allocation)) is not None and access.data is not None:
                assert access.offsets is not None
                scatter(contents, access.offsets, access.data, access.size, access.active)
                waves.machine.version += 1

    return run


def _atomic(d: Decoder, site: _Site, atomic: Atomic, source: str, target: str) -> Callable[[Waves], None]:
    keys, count = d.reading(source), site.size // 4
    result = Payload(site.size, registers(target)[:count])
    d.step.flows[-1][1].extend((key, ALL_BITS) for key in result.keys)

    is_integer = atomic.dtype.kind != "f" and "pk" not in atomic.name

    def run(waves: Waves) -> None:
        operands = [waves.dwords(keys[first : first + count]) for first in range(0, len(keys), count)]
        found, is_known = np.zeros((1, 1, 1, count), np.uint32), not waves.machine.dry
        for access in site.accesses(waves):
            releases: Any = TRUE
            is_held = access.allocation and not (waves.machine.dry and access.allocation.slots)
            if is_held and access.allocation and access.allocation.data is not None and access.offsets is not None:
                offsets = np.broadcast_to(access.offsets, (*waves.shape[:2], 1) if site.scalar else waves.shape)
                data = site.padded(access.allocation.data, offsets)
                old, changed = atomic.apply(
                    data, offsets, access.active, operands, bool(target), waves.machine.lane_order
                )
                if data is not access.allocation.data:
                    access.allocation.data[:] = data[: -site.slack]
                found, waves.machine.version = found | old, waves.machine.version + changed
                if access.allocation.address == HOSTCALL:
                    _serve_hostcall(waves, site.instruction)
                    is_known = True
                releases = (old == operands[1]).all(-1) if atomic.name == "cmpswap" else TRUE
            _announce(waves, access._replace(releases=releases if is_integer else None))
        if target:
            result.give(waves, found if is_known else None)

    return run


def _serve_hostcall(waves: Waves, index: int) -> None:
    machine = waves.machine
    for is_error, text in machine.hostcall.serve(functools.partial(use_heap, waves, index)) if machine.hostcall else ():
        if is_error:
            raise Trapped(index, waves.ordinal, text)
        if not machine.dry:
            print(text, end="")


def _load_to_lds(d: Decoder, site: _Site, offset: int) -> Callable[[Waves], None]:
    """Lanes land side by side, from the address in M0."""
    d.reading("m0")
    d.step.writes_lds, size = True, max(4, site.size)
    spread = offset + np.arange(d.lanes) * (16 if size == 12 else size)

    def run(waves: Waves) -> None:
        addresses = None if waves.machine.dry and waves.unknown([M0]) else waves.registers[M0] + spread
        access = Access(site.instruction, "write", None, addresses, waves.active, size, site.read(waves))
        waves.batch.lds.write(waves.groups, lds.announce(waves, access))

    return run


def _decode_scalar(d: Decoder, kind: str, payload: Payload, atomic: Atomic | None, coherent: bool) -> None:
    """Only CDNA has scalar stores and atomics."""
    data, *texts = d.operands
    base, offset = d.source(texts[0], "i64"), d.number("offset")
    more = d.source(texts[1], "u32" if registers(texts[1]) else "i32")
    size = payload.size
    keys = d.keys_read()

    def addresses(waves: Waves) -> tuple[np.ndarray, None]:
        return (base(waves) + offset + more(waves)) & -min(size, 4), None

    # The compiler widens a scalar load to a whole dword, and one of three dwords to four.
    slack = 0 if size < 4 or kind != "read" else 3 if size == 4 else size // 4 * (size >= 16)
    coherent |= d.step.index in d.code.word_atomics
    site = _Site(d.step.index, kind, size, addresses, keys, coherent, scalar=True, slack=slack)
    d.step.address, d.step.check, d.step.coherent = keys, site.check, coherent and kind != "write"
    if atomic:
        d.step.run = _atomic(d, site, atomic, data, data if coherent else "")
    elif kind == "write":
        d.step.run = _store(site, payload.stored_from(d, data))
    else:
        loaded = payload.loaded_to(d, data)
        d.step.run = lambda waves: loaded.give(waves, site.read(waves))

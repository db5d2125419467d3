"""The report of `registers`: each operand of some instructions, lane by lane."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rooflab.backends.probe import Operand, Snapshot
from rooflab.errors import RooflabError
from rooflab.isa.places import display_path
from rooflab.report.table import Report, Table

DTYPES = {
    "fp64": "<f8", "fp32": "<f4", "fp16": "<f2", "bf16": "<u2", "int64": "<i8", "int32": "<i4", "int16": "<i2",
    "int8": "i1", "uint64": "<u8", "uint32": "<u4", "uint16": "<u2", "uint8": "u1", "hex": "<u4",
}  # fmt: skip
_SUFFIXES = {
    "f64": "fp64", "f32": "fp32", "xf32": "fp32", "f16": "fp16", "bf16": "bf16", "i64": "int64", "i32": "int32",
    "i16": "int16", "i8": "int8", "iu8": "int8", "u64": "uint64", "u32": "uint32", "u16": "uint16", "fp8": "uint8",
    "bf8": "uint8", "f8f6f4": "uint8",
}  # fmt: skip
_TYPE = re.compile(rf"(?<=[_\d])({'|'.join(_SUFFIXES)})(?=_|$)")
_SHOWN = 8


def _dtype(text: str, number: int, operand: Operand, asked: str | None) -> str:
    """A name gives the result's type first. A load or a move has none, so its registers are whole numbers or bits."""
    name = text.split()[0]
    named = [_SUFFIXES[each] for each in _TYPE.findall(name)] if name.startswith("v_") and "::" not in text else []
    is_result = operand.written or (name.startswith(("v_mfma", "v_wmma")) and number == 3)
    guess = named[0 if is_result else -1] if named else "uint32" if operand.dwords.max() < 2**24 else "hex"
    dtype = guess if len(operand.dwords) == 1 else asked or guess
    is_mask = len(operand.dwords) == 1 and (operand.written or not operand.name.startswith("s")) and name[0] == "v"
    return "hex" if is_mask or operand.dwords[0].nbytes % np.dtype(DTYPES[dtype]).itemsize else dtype


def _values(dwords: np.ndarray, dtype: str) -> np.ndarray:
    values = np.ascontiguousarray(dwords).view(DTYPES[dtype])
    return (values.astype("<u4") << 16).view("<f4") if dtype == "bf16" else values


def _slots(operand: Operand, count: int) -> list[str]:
    """The name of each value of a lane: `v4`, or `v4.lo` and `v4.hi`, or the bytes `v4.0` to `v4.3`."""
    registers, first = operand.dwords.shape[1], re.match(r"([vas])\[(\d+)", operand.name)
    names = [f"{first[1]}{int(first[2]) + n}" for n in range(registers)] if first else [operand.name]
    names = names if len(names) == registers else [f"{operand.name}_lo", f"{operand.name}_hi"]
    if count < registers:
        return [f"{low}:{high}" for low, high in zip(names[::2], names[1::2], strict=True)]
    parts = {1: [""], 2: [".lo", ".hi"], 4: [".0", ".1", ".2", ".3"]}[count // registers]
    return [name + part for name in names for part in parts]


def _entry(execution: Snapshot, asked: str | None) -> dict[str, Any]:
    operands = []
    for number, operand in enumerate(execution.operands):
        values = _values(operand.dwords, dtype := _dtype(execution.text, number, operand, asked))
        operands.append({
            "name": operand.name, "role": "written" if operand.written else "read", "dtype": dtype,
            "slots": _slots(operand, values.shape[1]), "values": values.tolist(),
        })  # fmt: skip
    place = {"file": display_path(execution.place.file), "line": execution.place.line, "source": execution.source}
    return {"text": execution.text, **place, "active": execution.active.tolist(), "operands": operands}


def _shown(value: float, dtype: str) -> float | str:
    return f"{int(value):08x}" if dtype == "hex" else value if np.isfinite(value) else str(value)


def _table(entry: dict[str, Any], lanes: Sequence[int]) -> Table:
    rows, scalars = [], []
    for operand in entry["operands"]:
        for slot, values in zip(operand["slots"], zip(*operand["values"], strict=True), strict=True):
            shown = [_shown(value, operand["dtype"]) for value in values]
            if len(shown) == 1:
                scalars.append(f"{slot} = {shown[0]} ({operand['role']}, {operand['dtype']})")
            else:
                by_lane = {str(lane): shown[lane] if entry["active"][lane] else None for lane in lanes}
                rows.append({"register": slot, "is": f"{operand['role']}\xa0{operand['dtype']}", **by_lane})
    columns = {"register": "register", "is": "", **{str(lane): f"lane\xa0{lane}" for lane in lanes}}
    return Table(rows, columns, entry["text"], [", ".join(scalars)] if scalars else [])


def _records(entries: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for entry in entries:
        for operand in entry["operands"]:
            for lane, values in enumerate(operand["values"]):
                at = {"lane": lane, "active": entry["active"][lane]} if len(operand["values"]) > 1 else {}
                for slot, value in zip(operand["slots"], values, strict=True):
                    yield {
                        "instruction": entry["text"],
                        "register": slot,
                        "role": operand["role"],
                        **at,
                        "value": value,
                    }


@dataclass(frozen=True, repr=False)
class Registers(Report):
    def values(self, operand: int = 0, instruction: int = 0) -> np.ndarray:
        """One register operand as [lane, value], lowest bits first. Both are counted from 0, in the report's order."""
        try:
            return np.array(self.data["instructions"][instruction]["operands"][operand]["values"])
        except IndexError:
            raise RooflabError(f"the report has no operand {operand} of an instruction {instruction}") from None


def registers_report(
    facts: dict[str, Any], executions: Sequence[Snapshot], dtype: str | None, lanes: Sequence[int], notes: list[str]
) -> Registers:
    entries = [_entry(each, dtype) for each in executions]
    lines = dict.fromkeys(f"{each['file']}:{each['line']}: {each['source']}" for each in entries)
    program = ", ".join(map(str, facts["program"]))
    title = f"{facts['kernel']} on {facts['gpu']}, emulated: wave {facts['wave']} of program {program}"
    if len(entries) > _SHOWN:
        notes = [f"{len(entries) - _SHOWN} more instructions ran: choose with only=, or use to_frame().", *notes]
    if not all(each["active"][lane] for each in entries[:_SHOWN] for lane in lanes):
        notes = ["A dash is a lane that was off.", *notes]
    tables = [Table([], title=title, notes=list(lines)), *(_table(each, lanes) for each in entries[:_SHOWN])]
    data = facts | {"evidence": "emulated", "instructions": entries, "notes": notes}
    return Registers(data, tables + [Table([], notes=notes)] * bool(notes), records=list(_records(entries)))

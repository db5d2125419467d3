"""Evaluates the programs of a launch, one after another."""

import functools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rooflab.explain.formats import FLOATS, size_in_bytes
from rooflab.explain.meaning import arithmetic
from rooflab.explain.meaning.functions import BasicBlock, Statement
from rooflab.explain.meaning.hints import broken_hint
from rooflab.explain.meaning.ranges import (
    OrderDependent,
    Ranges,
    Undecided,
    any_unknown,
    are_apart,
    chosen,
    from_codes,
    hull,
    integers,
    undefined,
    widened,
)  # fmt: skip
from rooflab.explain.meaning.stores import RangeMemory, SourceStore
from rooflab.isa.places import Place, display_path

Values = list[Ranges]
NamedValues = dict[str, Ranges]
_ENDS = ("tt.return", "scf.yield", "scf.condition", "tt.reduce.return", "tt.scan.return")
_NO_EFFECT = ("tt.print", "tt.assert", "gpu.barrier", "ttg.barrier", "llvm.intr.assume")
# A sum that the compiler may regroup is evaluated in one order, and each of its steps gets this much more room.
_REGROUPED_ULPS = 16
_REGROUPABLE = ("arith.addf", "arith.subf", "arith.mulf", "arith.divf", "math.fma")
_ELEMENTS_IN_A_STEP = 2048


class OutOfSteps(Exception):
    pass


class Evaluator:
    """It may take so many `steps`, of which an operation on a small tensor is one.

    `executions` counts each statement's. `broken_hints` has each promise to the compiler that proved false. With
    `shuffled`, an operation that may reorder its elements does so; `may_reorder` says that there was one.
    """

    def __init__(
        self, functions: dict[str, list[BasicBlock]], arguments: Sequence[bytes], grid: Sequence[int],
        memory: RangeMemory, steps: int, shuffled: bool = False,
    ) -> None:  # fmt: skip
        self._functions, self._grid, self.memory, self.steps, self._shuffled = functions, grid, memory, steps, shuffled
        self._arguments = []
        for (_, kind), given in zip(functions[""][0].parameters, arguments, strict=False):
            code = np.frombuffer(given, f"u{size_in_bytes(kind)}", 1).reshape(())
            self._arguments.append(from_codes(code, code, kind))
        self.executions, self.broken_hints, self.may_reorder = Counter[Statement](), dict[Place | None, str](), False
        self._program, self._is_regrouped = (0, 0, 0), False
        self._calls: list[Place | None] = [None]
        self._terms: dict[int, tuple[Ranges, int]] = {}

    def run(self, program: tuple[int, ...]) -> None:
        self._program = program  # type: ignore[assignment]
        with np.errstate(all="ignore"):
            self._region(self._functions[""], self._arguments, {})

    def _region(self, region: list[BasicBlock], given: Values, scope: NamedValues) -> Values:
        block = region[0]
        while True:
            scope.update(zip((name for name, _ in block.parameters), given, strict=False))
            for statement in block.statements:
                self.executions[statement] += 1
                if statement.name in _ENDS:
                    return [scope[each] for each in statement.operands]
                if statement.name.startswith("cf."):
                    targets = re.findall(r"\^(\w+)(?:\(([^:]*))?", statement.text)
                    is_second = len(targets) > 1 and not scope[statement.operands[0]].certain("a branch")
                    label, passed = targets[is_second]
                    block = next(each for each in region if each.label == label)
                    given = [scope[each] for each in passed.replace(",", " ").split()]
                    break
                results = self._statement(statement, scope)
                scope.update(zip(statement.results, results, strict=False))
                self.steps -= 1 + sum(each.low.size for each in results) // _ELEMENTS_IN_A_STEP
                if self.steps < 0:
                    raise OutOfSteps
                if hint := broken_hint(statement, results or [scope[each] for each in statement.operands[:1]]):
                    self.broken_hints.setdefault(statement.place or self._calls[-1], hint)
            else:
                return []

    def _statement(self, statement: Statement, scope: NamedValues) -> Values:
        name = statement.name
        if name in ("scf.for", "scf.while"):
            return self._loop(statement, scope)
        operands = [scope[each] for each in statement.operands]
        if name == "scf.if":
            sides = [functools.partial(self._region, each, [], scope) for each in statement.regions] + [list]
            if operands[0].low.ndim:  # In the function of a reduction, which is given many elements at once.
                return [chosen(operands[0], *pair) for pair in zip(sides[0](), sides[1](), strict=True)]
            return sides[0 if operands[0].certain("a branch") else 1]()
        if name == "tt.call":
            self._calls.append(statement.place or self._calls[-1])
            results = self._region(self._functions[statement.callee], operands, {})
            self._calls.pop()
            return results
        if name in ("tt.reduce", "tt.scan"):
            return self._combine(statement, operands, scope)
        if name in ("tt.load", "tt.store", "tt.atomic_rmw", "tt.atomic_cas"):
            return self._access(statement, *operands)
        if name == "tt.split":
            return [operands[0].moved(lambda each, side=side: each[..., side]) for side in (0, 1)]  # type: ignore[misc]
        return [] if name in _NO_EFFECT else [self._value(statement, operands)]

    def _loop(self, statement: Statement, scope: NamedValues) -> Values:
        if statement.name == "scf.while":
            names, carried = statement.operands[::2], [scope[each] for each in statement.operands[1::2]]
            while True:
                scope.update(zip(names, carried, strict=True))
                goes_on, *carried = self._region(statement.regions[0], [], scope)
                if not goes_on.certain("a loop's length"):
                    return carried
                carried = self._region(statement.regions[1], carried, scope)
        counter, bounds, names = statement.operands[0], statement.operands[1:4], statement.operands[4::2]
        start, stop, step = (int(scope[each].certain("a loop's length")) for each in bounds)
        if step <= 0:
            raise Undecided("a loop's step is not positive, which Triton leaves undefined")
        carried = [scope[each] for each in statement.operands[5::2]]
        for number in range(start, stop, step):
            scope.update(zip(names, carried, strict=True))
            scope[counter] = integers(number, scope[bounds[0]].kind)
            carried = self._region(statement.regions[0], [], scope)
        return carried

    def _value(self, statement: Statement, operands: Values) -> Ranges:
        name, shape, axis = statement.name.partition(".")[2], statement.shape, statement.numbers("axis")
        if name == "constant":
            return arithmetic.constant(statement)
        if name == "poison":
            return undefined(statement.kind, shape)
        if name == "make_range":
            return integers(np.arange(*statement.numbers("start"), *statement.numbers("end")), "i32")
        if name in ("get_program_id", "get_num_programs"):
            along = "xyz".index(statement.text.split()[1])
            return integers((self._program if name == "get_program_id" else self._grid)[along], "i32")
        first, *rest = operands or [undefined("i1", ())]
        if self._is_regrouped and name in ("splat", "unsplat"):
            # In the function of a reduction, each scalar stands for many. So does a tensor of one element.
            if math.prod(shape) > 1:
                raise Undecided("the function of a reduction or a scan makes a tensor")
            return first
        if name in ("splat", "broadcast"):
            return first.moved(lambda each: np.broadcast_to(each, shape))
        if name in ("cat", "join"):
            low, high = (np.stack([first[end], rest[0][end]], -1 if name == "join" else 0) for end in (0, 1))
            first = Ranges(low, high, first.kind)
        if name in ("cat", "join", "reshape", "expand_dims", "convert_layout", "unsplat"):
            if name == "cat" or "allow_reorder" in statement.text:
                self.may_reorder = True
                if self._shuffled:
                    order = np.random.default_rng(self.steps).permutation(first.low.size)
                    first = first.moved(lambda each: each.ravel()[order])
            return first.moved(lambda each: each.reshape(() if name == "unsplat" else shape))
        if name == "trans":
            return first.moved(lambda each: each.transpose(statement.numbers("order")))
        if name == "addptr":
            return integers(first.low + rest[0].low * size_in_bytes(first.kind[1:]), first.kind, any_unknown(operands))
        if name == "gather":
            at, count = rest[0].low, first.low.shape[axis[0]]
            found = first.moved(lambda each: np.take_along_axis(each, at.clip(0, count - 1), axis[0]))
            return chosen(integers(rest[0].unknown | (at < 0) | (at >= count), "i1"), undefined(first.kind, ()), found)
        if name == "histogram":
            counted = rest[0].certain("a mask") != 0 if rest else np.ones(first.low.shape, bool)
            bins = first.certain("a histogram", counted)[counted]
            is_outside = bool(((bins < 0) | (bins >= shape[0])).any())  # Versions differ in what becomes of those.
            return integers(np.bincount(bins.clip(0, shape[0] - 1), minlength=shape[0]), statement.kind, is_outside)
        if name == "dot":
            return self._with_terms(arithmetic.dot(statement, *operands), first.low.shape[-1])
        return self._regrouped(statement, operands, arithmetic.elementwise(statement, operands or [first]))

    def _with_terms(self, result: Ranges, count: int) -> Ranges:
        """Remembers that it is a sum of so many terms, among which the compiler may put what is added to it next."""
        self._terms = dict([*self._terms.items()][-8:]) | {id(result): (result, count)}
        return result

    def _regrouped(self, statement: Statement, operands: Values, result: Ranges) -> Ranges:
        if statement.name not in _REGROUPABLE:
            return result
        is_sum = statement.name in ("arith.addf", "arith.subf")
        terms = sum(self._terms[id(each)][1] for each in operands if id(each) in self._terms) * is_sum
        if not (ulps := 2 * terms + _REGROUPED_ULPS * self._is_regrouped):
            return result
        return widened(
            result, ulps * FLOATS[result.kind].eps * sum(each.size for each in (operands if is_sum else [result]))
        )

    def _combine(self, statement: Statement, operands: Values, scope: NamedValues) -> Values:
        """It is evaluated in two orders, since nothing says that its function gives one answer for all."""
        if self._is_regrouped:
            raise Undecided("the function of a reduction or a scan has another in it")
        [axis], self._is_regrouped = statement.numbers("axis"), True
        step = -1 if statement.attribute("reverse") == "true" else 1
        rows = [each.moved(lambda end: np.moveaxis(end, axis, 0)[::step]) for each in operands]
        count = len(rows[0].low)

        def combined(values: Values, left: Any, right: Any) -> Values:
            given = [each.moved(operator.itemgetter(part)) for part in (left, right) for each in values]
            results = self._region(statement.regions[0], given, scope)
            return [each.moved(lambda end: np.broadcast_to(end, given[0].low.shape)) for each in results]

        def reduced(sides: Callable[[int], tuple[slice, slice]]) -> Values:
            values = rows
            while len(values[0].low) > 1:
                values = combined(values, *sides(len(values[0].low) // 2))
            return [each.moved(lambda end: end[0]) for each in values]

        def scanned(partners: Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]) -> Values:
            values = rows
            for level in range(int(math.log2(count))):
                left, right = partners(np.arange(count), 2**level)
                later = combined(values, left, right)
                values = [Ranges(old.low.copy(), old.high.copy(), old.kind) for old in values]
                for old, new in zip(values, later, strict=True):
                    old.low[right], old.high[right] = new.low, new.high
            return [each.moved(lambda end: np.moveaxis(end[::step], 0, axis)) for each in values]

        if is_reduction := statement.name == "tt.reduce":
            one = reduced(lambda half: (slice(half), slice(half, None)))
            other = reduced(lambda _: (slice(1, None, 2), slice(0, None, 2)))
        else:
            one = scanned(lambda at, distance: (at[:-distance], at[distance:]))
            other = scanned(lambda at, half: (at[at & half > 0] // half * half - 1, at[at & half > 0]))
        if any(map(are_apart, one, other)):
            place = statement.place or self._calls[-1]
            where = f" at {display_path(place.file)}:{place.line}" if place else ""
            what, needs = ("reduction", "associative and commutative") if is_reduction else ("scan", "associative")
            raise OrderDependent(f"the function of the {what}{where} is not {needs}")
        self._is_regrouped = False
        return [self._with_terms(hull(*pair), _REGROUPED_ULPS) for pair in zip(one, other, strict=True)]

    def _access(self, statement: Statement, pointers: Ranges, *rest: Ranges) -> Values:
        kind, is_load = pointers.kind[1:], statement.name == "tt.load"
        masks: Any = () if statement.name == "tt.atomic_cas" else rest[:1] if is_load else rest[1:]
        if is_load:
            mask = masks[0] if masks else integers(1, "i1")
            loaded = self.memory.load(pointers.low, mask.high != 0, kind)
            loaded = chosen(integers(pointers.unknown, "i1"), undefined(kind, ()), loaded)
            return [chosen(mask, loaded, rest[1] if rest[1:] else undefined(kind, ()))]
        active = np.broadcast_to(masks[0].certain("a store's mask") != 0 if masks else True, pointers.low.shape)
        addresses, is_atomic = pointers.certain("a store's address", active)[active], statement.name != "tt.store"
        store = SourceStore(statement.place or self._calls[-1], self._program, addresses, kind, is_atomic)
        values = rest[0].moved(lambda each: np.broadcast_to(each, active.shape)[active])
        if not is_atomic:
            self.memory.store(store, values)
            return []
        self.memory.update(store, statement.text.split()[1].rstrip(","), values)
        return [undefined(kind, pointers.low.shape)]

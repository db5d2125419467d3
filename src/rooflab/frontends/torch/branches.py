"""Finds the launches that a value which is being read may decide, by following it through the user's source.

It is followed through variables and attributes, into the functions that get it, and out to the callers that it is
returned to. What a branch on it assigns or returns depends on it too.
"""

import ast
import itertools
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from rooflab.frontends.statements import Lines, fails, function_around, source_of, statement_at, tree_of
from rooflab.frontends.torch.launchers import Launchers, Namespace, scope_of, value_of

# These say nothing of a tensor's values.
_OF_THE_LAYOUT = (
    "shape", "dtype", "device", "ndim", "dim", "size", "stride", "numel", "element_size", "is_cuda", "is_contiguous",
    "requires_grad", "len", "isinstance", "empty_like", "zeros_like", "new_empty", "new_zeros",
)  # fmt: skip
_STORING = ("append", "extend", "insert", "add", "update")
_ASSIGNING = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.NamedExpr)
_LEAVING = (ast.Return, ast.Continue, ast.Break)
_OPTIONS = ("num_warps", "num_stages")


class Decided(NamedTuple):
    """Code with a launch. If it `is_one_side` of a branch, a launch from its lines shows that it was not left out."""

    lines: Lines
    is_one_side: bool


def _holder(target: ast.AST) -> Iterator[str]:
    """The variables that an assignment to `target` changes. An attribute is known by its name alone, after a dot."""
    if isinstance(target, ast.Name):
        yield target.id
    elif isinstance(target, ast.Attribute):
        yield f".{target.attr}"
    for each in getattr(target, "elts", [target.value] if isinstance(target, ast.Subscript | ast.Starred) else []):
        yield from _holder(each)


def _name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _reading(frame: FrameType) -> set[ast.AST]:
    """The nodes of the expression that the frame is evaluating. Before Python 3.11, of its whole statement's."""
    statement = statement_at(frame)
    own = getattr(statement, "test", None) or getattr(statement, "iter", None) or statement
    positions: Any = getattr(frame.f_code, "co_positions", tuple)()
    first, last, start, end = next(itertools.islice(positions, frame.f_lasti // 2, None), (None,) * 4)
    nodes = [each for each in ast.walk(own) if isinstance(each, ast.expr) and start is not None]
    around = [x for x in nodes if (x.lineno, x.col_offset) <= (first, start) and (last, end) <= _end(x)]
    if around and isinstance(around[-1], ast.Call):  # Its arguments are not its result.
        return {around[-1]}
    return {each for each in ast.walk([own, *around][-1]) if isinstance(each, ast.expr)}


def _arguments(call: ast.Call, parameters: list[str]) -> dict[str, ast.expr]:
    return dict(zip(parameters, call.args, strict=False)) | {each.arg: each.value for each in call.keywords if each.arg}


def _end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


class _Flow:
    """Within one scope: the `holders` of the value, and the `sides` of the branches that depend on it."""

    def __init__(self, scope: Namespace, reading: set[ast.AST], holders: set[str]) -> None:
        self.scope, self._reading, self.holders = scope, reading, set(holders)
        self._nodes, self.sides, self.returns = list(ast.walk(scope.node)), list[list[ast.stmt]](), False
        count = -1
        while count < len(self.holders):
            count, self.sides = len(self.holders), list(self._sides())
            forks = [each for each in self._nodes if self._goes_on_either_way(each)]
            chosen = {each for fork in forks for each in ast.walk(fork)}
            for node in self._nodes:
                self._follow(node, node in chosen)
        # A literal that one side returns is a flag or a size.
        returns = (each for side in self.sides for statement in side for each in ast.walk(statement))
        values = (each.value for each in returns if isinstance(each, ast.Return))
        self.returns |= any(isinstance(each, ast.Constant) and each.value is not None for each in values)

    def _goes_on_either_way(self, node: ast.AST) -> bool:
        """Whether it is a branch on the value, whose assignments the code after it meets or not."""
        if not isinstance(node, ast.If | ast.While):
            return isinstance(node, ast.Match) and self.depends(node.subject)
        ends = node.body[-1:] + node.orelse[-1:]
        return self.depends(node.test) and not any(fails(each) or isinstance(each, ast.Return) for each in ends)

    def depends(self, node: ast.AST | None) -> bool:
        if node is None or node in self._reading:
            return node is not None
        if isinstance(node, ast.Name | ast.Attribute) and not self.holders.isdisjoint(_holder(node)):
            return True
        is_for_none = isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot)
        if is_for_none or (
            isinstance(node, ast.Attribute | ast.Call) and _name(getattr(node, "func", node)) in _OF_THE_LAYOUT
        ):
            return any(each in self._reading for each in ast.walk(node))
        return any(map(self.depends, ast.iter_child_nodes(node)))

    def _follow(self, node: Any, is_chosen: bool) -> None:
        targets: list[Any] = []
        if isinstance(node, _ASSIGNING) and (is_chosen or self.depends(node.value)):
            targets = getattr(node, "targets", None) or [vars(node)["target"]]
        elif isinstance(node, ast.For | ast.comprehension) and self.depends(node.iter):
            targets = [node.target]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _STORING:
            targets = [node.func.value] * any(map(self.depends, node.args))
        elif isinstance(node, ast.Return | ast.Yield):
            self.returns |= self.depends(node.value)
        self.holders.update(name for each in targets for name in _holder(each))

    def _sides(self) -> Iterator[list[ast.stmt]]:
        for block in (each for node in self._nodes for _, each in ast.iter_fields(node) if isinstance(each, list)):
            for at, each in enumerate(block):
                if isinstance(each, ast.Match) and self.depends(each.subject):
                    yield from (case.body for case in each.cases)
                elif isinstance(each, ast.If | ast.While) and self.depends(each.test):
                    # What follows a failed check is no launch that the code means to make.
                    sides = [side for side in (each.body, each.orelse) if side and not any(map(fails, side))]
                    yield from sides
                    if leaving := [side[-1] for side in sides if isinstance(side[-1], _LEAVING)]:
                        yield from filter(None, [self._rest(each, leaving[0], block[at + 1 :])])

    def _rest(self, branch: ast.stmt, leaving: ast.stmt, in_its_block: list[ast.stmt]) -> list[ast.stmt]:
        """What is left out when one side of a branch leaves."""
        if not isinstance(leaving, ast.Return):
            return in_its_block
        function = function_around(source_of(self.scope.file), branch.lineno)
        later = (each for each in ast.walk(function) if isinstance(each, ast.stmt) and each.lineno > _end(branch)[0])
        return sorted(later, key=lambda each: each.lineno)

    def _choices(self, node: Any) -> list[Any]:
        """The parts of an expression that the value chooses among."""
        if isinstance(node, ast.IfExp) and self.depends(node.test):
            return [node.body, node.orelse]
        if isinstance(node, ast.BoolOp):
            return next((node.values[at + 1 :] for at, each in enumerate(node.values) if self.depends(each)), [])
        if any(self.depends(test) for each in getattr(node, "generators", ()) for test in each.ifs):
            return [getattr(node, "elt", None) or node.value]
        if isinstance(node, ast.Subscript) and self.depends(node.slice):
            return [node.value] * isinstance(value_of(node.value, self.scope.names), dict | list | tuple)
        return []

    def _given(self, call: ast.Call, parameters: list[str]) -> set[str]:
        """The parameters that get the value."""
        return {name for name, value in _arguments(call, parameters).items() if self.depends(value)}

    def _chooses_code(self, call: ast.Call) -> bool:
        """Whether it is a launch that compiles the value in, so that the real one would give other code."""
        kernel: Any = value_of(call.func.value, self.scope.names) if isinstance(call.func, ast.Subscript) else None
        while "fn" in getattr(kernel, "__dict__", ()) and "params" not in vars(kernel):
            kernel = kernel.fn
        parameters = getattr(kernel, "__dict__", {}).get("params", ())
        compiled_in = [*(each.name for each in parameters if each.is_constexpr), *_OPTIONS]
        return bool(parameters) and not self._given(call, [each.name for each in parameters]).isdisjoint(compiled_in)

    def decided(self, seen: set[object]) -> Iterator[Decided]:
        """`seen` has what has been followed already."""
        file = self.scope.file
        for side in self.sides:
            if Launchers().in_code(side, self.scope):
                yield Decided(Lines(file, side[0].lineno, max(_end(each)[0] for each in side)), True)
        for node in (each for each in self._nodes if isinstance(each, ast.expr)):
            call = node if isinstance(node, ast.Call) and any(map(self.depends, [*node.args, *node.keywords])) else None
            if Launchers().in_code(self._choices(node), self.scope) or (call and self._chooses_code(call)):
                yield Decided(Lines(file, node.lineno, _end(node)[0]), False)
            elif call and call not in seen and (found := scope_of(value_of(call.func, self.scope.names))):
                seen.add(call)
                scope, parameters = found
                for name, value in _arguments(call, parameters).items():
                    scope.names[name] = value_of(value, self.scope.names)
                yield from _Flow(scope, set(), self._given(call, parameters)).decided(seen)


def decided_launches(frames: list[FrameType]) -> Iterator[Decided]:
    """`frames` are those of the user's code, from the one that reads the value outwards."""
    attributes, is_returned, seen = set[str](), True, set[object]()
    for frame in frames:
        file, reading = frame.f_code.co_filename, _reading(frame) if is_returned else set()
        names = frame.f_builtins | frame.f_globals | dict(frame.f_locals)
        flow = _Flow(Namespace(file, function_around(source_of(file), frame.f_lineno), names), reading, attributes)
        yield from flow.decided(seen)
        attributes = {each for each in flow.holders if each.startswith(".")}
        if attributes and (key := (file, frozenset(attributes))) not in seen:  # Any method may read them.
            seen.add(key)
            yield from _Flow(Namespace(file, tree_of(source_of(file)), names), set(), attributes).decided(seen)
        # The frame of a lambda or a comprehension has no `return` in its text.
        is_returned = flow.returns or (is_returned and frame.f_code.co_name.startswith("<"))
        if not (is_returned or attributes):
            return

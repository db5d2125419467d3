"""What the user's code means to do with an exception or a value, read from the statements that are running now."""

import ast
import functools
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import NamedTuple

from rooflab.user_code import is_users

_EXPECTING = re.compile(r"raises\w*|assertRaises\w*|assert_raises\w*|RaisesGroup")
_FAILING = ("fail", "exit")
_SHOWING = re.compile(r"print|assert\w*|debug|info|warn\w*|write")
_ROUNDING = ("int", "round", "ceil", "floor", "trunc")


@functools.lru_cache(maxsize=64)
def _tree(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # The file has changed since it was loaded.
        return ast.Module([], [])


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= (getattr(node, "end_lineno", 0) or 0)


@functools.lru_cache(maxsize=4096)
def _around(source: str, line: int) -> list[ast.AST]:
    """The statements that hold a line, outermost first, within its own function."""
    found, node = list[ast.AST](), _tree(source)
    while True:
        inner = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.stmt | ast.ExceptHandler))
        if (child := next((each for each in inner if _holds(each, line)), None)) is None:
            return found
        found, node = [] if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef) else [*found, child], child


def _source(frame: FrameType) -> str:
    return "".join(linecache.getlines(frame.f_code.co_filename))


def _statements(frame: FrameType) -> list[ast.AST]:
    return _around(_source(frame), frame.f_lineno or 0)


def _users_frames() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if is_users(frame)]


def _called(node: ast.AST) -> str:
    """The last name of the function, if `node` is a call."""
    node = node.value if isinstance(node, ast.Expr) else node
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def _fails(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assert):
        return isinstance(statement.test, ast.Constant) and not statement.test.value
    return isinstance(statement, ast.Raise) or _called(statement) in _FAILING


def _expects(node: ast.AST, line: int) -> bool:
    if isinstance(node, ast.With):
        return any(_EXPECTING.fullmatch(_called(item.context_expr)) for item in node.items)
    if isinstance(node, ast.Try) and _catches(node, line):  # To get through without an exception is a failure.
        return any(map(_fails, [*node.body[1:][-1:], *node.orelse]))
    return bool(_EXPECTING.fullmatch(_called(node)))


def _catches(node: ast.AST, line: int) -> bool:
    if isinstance(node, ast.With):
        return any(_called(item.context_expr) == "suppress" for item in node.items)
    return isinstance(node, ast.Try) and bool(node.handlers) and any(_holds(each, line) for each in node.body)


@functools.lru_cache(maxsize=1024)
def _only_checks(source: str, line: int, depth: int = 3) -> bool:
    """Whether this line asserts or shows its values, or keeps them in a variable that only such lines use."""
    statement = next(reversed(_around(source, line)), None)
    if isinstance(statement, ast.If) and statement.body[0].lineno > statement.lineno:
        return all(_fails(each) or _only_checks(source, each.lineno, 0) for each in statement.body + statement.orelse)
    if isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name) and depth:
        names = (node for node in ast.walk(_tree(source)) if isinstance(node, ast.Name) and node.id == target.id)
        return all(_only_checks(source, node.lineno, depth - 1) for node in names if isinstance(node.ctx, ast.Load))
    return isinstance(statement, ast.Assert | ast.Raise) or bool(statement and _SHOWING.fullmatch(_called(statement)))


def _own_part(statement: ast.AST) -> ast.AST:
    """Of a statement with a body, its head."""
    return getattr(statement, "test", None) or getattr(statement, "iter", None) or statement


class Lines(NamedTuple):
    file: str
    first: int
    last: int

    def are_running(self) -> bool:
        stack = traceback.walk_stack(sys._getframe(1))
        return any(frame.f_code.co_filename == self.file and self.first <= line <= self.last for frame, line in stack)


def _function_around(source: str, line: int) -> ast.AST:
    functions = (each for each in ast.walk(_tree(source)) if isinstance(each, ast.FunctionDef) and _holds(each, line))
    return max(functions, key=lambda each: each.lineno, default=_tree(source))


def _names(node: ast.AST, context: type) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)}


@functools.lru_cache(maxsize=1024)
def _branches(source: str, line: int) -> list[list[ast.stmt]]:
    """The statements that run or not by the value that a line reads, directly or through its function's variables."""
    if (statement := next(reversed(_around(source, line)), None)) is None:
        return []
    nodes = list(ast.walk(_function_around(source, line)))
    assignments = [each for each in nodes if isinstance(each, ast.Assign | ast.AugAssign | ast.AnnAssign)]
    holders = _names(statement, ast.Store) if statement in assignments else set()
    for each in sorted(assignments, key=lambda each: each.lineno):
        if each.lineno > line and holders & _names(each, ast.Load):
            holders |= _names(each, ast.Store)
    found: list[list[ast.stmt]] = []
    for block in (value for node in nodes for _, value in ast.iter_fields(node) if isinstance(value, list)):
        for at, each in enumerate(block):
            if isinstance(each, ast.If | ast.While) and (each is statement or holders & _names(each.test, ast.Load)):
                leaves = isinstance(each.body[-1], ast.Return | ast.Continue | ast.Break)
                # What follows a failed check is no launch that the code means to make.
                is_check = any(map(_fails, each.body))
                found += [each.orelse] if is_check else [each.body, each.orelse, block[at + 1 :] * leaves]
    return [each for each in found if each]


def _value_of(node: ast.AST, names: dict[str, object]) -> object:
    """What a name or a module's attribute stands for. None of the user's code runs to tell."""
    if isinstance(node, ast.Attribute) and isinstance(module := _value_of(node.value, names), ModuleType):
        return vars(module).get(node.attr)
    return names.get(node.id) if isinstance(node, ast.Name) else None


def _launches(value: object, depth: int = 3) -> bool:
    """Whether it is a kernel, or a function that names one."""
    if isinstance(value, FunctionType):
        return depth > 0 and any(_launches(value.__globals__.get(name), depth - 1) for name in value.__code__.co_names)
    return any(each.__name__ == "KernelInterface" for each in type(value).__mro__)


class Statements:
    """Statements that were already running when this was made are the caller's, and do not count."""

    def __init__(self) -> None:
        self._callers = dict(traceback.walk_stack(sys._getframe(1)))

    def _running(self) -> Iterator[tuple[ast.AST, int]]:
        for frame, line in traceback.walk_stack(sys._getframe(1)):
            # A lambda runs where it is called, and not within the statements round its text.
            if is_users(frame) and frame.f_code.co_name != "<lambda>":
                began = self._callers.get(frame, -1)
                yield from ((node, line) for node in _statements(frame) if not _holds(node, began))
            if frame in self._callers:
                return

    def _innermost(self) -> ast.AST:
        return next((node for frame in _users_frames() for node in _statements(frame)[-1:]), ast.Pass())

    def expect_an_exception(self) -> bool:
        """As within `pytest.raises`, `assertRaises`, or a `try` that fails if nothing is raised."""
        return any(_expects(node, line) for node, line in self._running())

    def handle_an_exception(self) -> bool:
        return any(_catches(node, line) or _expects(node, line) for node, line in self._running())

    def mention(self, *names: str) -> bool:
        """Whether the user's innermost function has one of these names or attributes in it."""
        return any(name in frame.f_code.co_names for frame in _users_frames()[:1] for name in names)

    def only_check_a_value(self) -> bool:
        """Whether the value that is being read is only asserted or shown, so that nothing later depends on it."""
        return any(_only_checks(_source(frame), frame.f_lineno) for frame in _users_frames()[:1])

    def round_a_value(self) -> bool:
        return any(_called(node) in _ROUNDING for node in ast.walk(_own_part(self._innermost())))

    def choose_a_launch(self) -> bool:
        """Whether the value that is being read is the condition of a branch or loop with a `kernel[grid](...)`."""
        statement = self._innermost()
        calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
        return isinstance(statement, ast.If | ast.While) and any(isinstance(each.func, ast.Subscript) for each in calls)

    def launches_that_depend(self) -> Iterator[Lines]:
        """The branches with a launch, or a call of a launcher, that the value which is being read may leave out."""
        for frame in _users_frames()[:1]:
            names = frame.f_globals | dict(frame.f_locals)
            for block in _branches(_source(frame), frame.f_lineno):
                calls = [node.func for each in block for node in ast.walk(each) if isinstance(node, ast.Call)]
                called = (each.value if isinstance(each, ast.Subscript) else each for each in calls)
                if any(_launches(_value_of(each, names)) for each in called):
                    yield Lines(frame.f_code.co_filename, block[0].lineno, block[-1].end_lineno or 0)

"""What the user's code means to do with an exception or a value, read from the statements that are running now."""

import ast
import functools
import itertools
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from rooflab.user_code import is_users

_EXPECTING = re.compile(r"raises\w*|assertRaises\w*|assert_raises\w*|RaisesGroup")
_FAILING = ("fail", "exit")
SHOWING = re.compile(r"print|assert\w*|debug|info|warn\w*|write")
_ROUNDING = ("int", "round", "ceil", "floor", "trunc")


@functools.lru_cache(maxsize=64)
def tree_of(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # The file has changed since it was loaded.
        return ast.Module([], [])


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= (getattr(node, "end_lineno", 0) or 0)


@functools.lru_cache(maxsize=4096)
def _around(source: str, line: int) -> list[ast.AST]:
    """The statements that hold a line, outermost first, within its own function."""
    found, node = list[ast.AST](), tree_of(source)
    while True:
        inner = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.stmt | ast.ExceptHandler))
        if (child := next((each for each in inner if _holds(each, line)), None)) is None:
            return found
        found, node = [] if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef) else [*found, child], child


def source_of(file: str) -> str:
    return "".join(linecache.getlines(file))


def _statements(frame: FrameType) -> list[ast.AST]:
    return _around(source_of(frame.f_code.co_filename), frame.f_lineno or 0)


def statement_at(frame: FrameType) -> ast.AST:
    """The innermost one that it is running."""
    return next(reversed(_statements(frame)), ast.Pass())


def _users_frames() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if is_users(frame)]


def _called(node: ast.AST) -> str:
    """The last name of the function, if `node` is a call."""
    node = node.value if isinstance(node, ast.Expr) else node
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def fails(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assert):
        return isinstance(statement.test, ast.Constant) and not statement.test.value
    return isinstance(statement, ast.Raise) or _called(statement) in _FAILING


def _expects(node: ast.AST, line: int) -> bool:
    if isinstance(node, ast.With):
        return any(_EXPECTING.fullmatch(_called(item.context_expr)) for item in node.items)
    if isinstance(node, ast.Try) and _catches(node, line):  # To get through without an exception is a failure.
        return any(map(fails, [*node.body[1:][-1:], *node.orelse]))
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
        return all(fails(each) or _only_checks(source, each.lineno, 0) for each in statement.body + statement.orelse)
    if isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name) and depth:
        names = (node for node in ast.walk(tree_of(source)) if isinstance(node, ast.Name) and node.id == target.id)
        return all(_only_checks(source, node.lineno, depth - 1) for node in names if isinstance(node.ctx, ast.Load))
    return isinstance(statement, ast.Assert | ast.Raise) or bool(statement and SHOWING.fullmatch(_called(statement)))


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


def function_around(source: str, line: int) -> ast.AST:
    """Or else the module."""
    functions = (each for each in ast.walk(tree_of(source)) if isinstance(each, ast.FunctionDef) and _holds(each, line))
    return max(functions, key=lambda each: each.lineno, default=tree_of(source))


@functools.lru_cache(maxsize=64)
def _functions(source: str) -> dict[int, ast.AST]:
    functions = (each for each in ast.walk(tree_of(source)) if isinstance(each, ast.FunctionDef | ast.Lambda))
    return {[*getattr(each, "decorator_list", ()), each][0].lineno: each for each in functions}


def function_at(source: str, first_line: int) -> ast.AST | None:
    """A function starts at its first decorator."""
    return _functions(source).get(first_line)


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
        return any(_only_checks(source_of(frame.f_code.co_filename), frame.f_lineno) for frame in _users_frames()[:1])

    def round_a_value(self) -> bool:
        return any(_called(node) in _ROUNDING for node in ast.walk(_own_part(self._innermost())))

    def choose_a_launch(self) -> bool:
        """Whether the value that is being read is the condition of a branch or loop with a `kernel[grid](...)`."""
        statement = self._innermost()
        calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
        return isinstance(statement, ast.If | ast.While) and any(isinstance(each.func, ast.Subscript) for each in calls)

    def frames(self) -> list[FrameType]:
        """Those of the user's code, innermost first."""
        ours = itertools.takewhile(lambda frame: frame not in self._callers, _users_frames())
        return list(ours) or _users_frames()[:1]

"""Whether a piece of the user's code may launch a kernel. None of that code runs to tell."""

import ast
import builtins
import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from rooflab.frontends.statements import SHOWING, function_at, source_of
from rooflab.user_code import is_users_file

UNKNOWN = object()
"""What a name stands for, if it has no value yet."""
_PLAIN_TYPES = (torch.Tensor, list, dict, set, str, float)
_KERNEL_CLASSES = ("KernelInterface", "_CudaKernel", "OptimizedModule")
_TORCHS_OPERATOR = re.compile(r"(aten|prims|profiler)\b")
_DEPTH_IN_PACKAGES = 4


class Namespace(NamedTuple):
    """A function or a module, and the values of the names that it can use."""

    file: str
    node: ast.AST
    names: dict[str, object]


def _attribute(owner: object, name: str) -> object:
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and name == "apply":
        return owner
    if isinstance(owner, torch._ops._Ops | torch._ops._OpNamespace | torch._ops.OpOverloadPacket):
        return getattr(owner, name, UNKNOWN)
    if isinstance(owner, torch.nn.Module) and name in vars(owner).get("_modules", ()):
        return owner._modules[name]
    value = inspect.getattr_static(owner, name, UNKNOWN)
    if isinstance(value, staticmethod):
        return value.__func__
    if isinstance(value, classmethod):
        return MethodType(value.__func__, owner if isinstance(owner, type) else type(owner))
    is_method = isinstance(value, FunctionType) and inspect.getattr_static(type(owner), name, None) is value
    return MethodType(value, owner) if is_method else value


def value_of(node: ast.AST, names: dict[str, object]) -> object:
    """What a name, or a chain of attributes, stands for."""
    if isinstance(node, ast.Attribute) and (owner := value_of(node.value, names)) is not UNKNOWN:
        return _attribute(owner, node.attr)
    return names.get(node.id, UNKNOWN) if isinstance(node, ast.Name) else UNKNOWN


def _parts(value: object) -> Iterable[object]:
    """What runs in its place when it is called, or when one of its items is."""
    if isinstance(value, torch.nn.Module):
        return [_attribute(value, "forward"), *vars(value).get("_modules", {}).values()]
    if isinstance(value, type):
        is_function = issubclass(value, torch.autograd.Function)
        return [_attribute(value, name) for name in (("forward", "backward") if is_function else ("__init__",))]
    if isinstance(value, functools.partial):
        return [value.func]
    if isinstance(value, dict | list | tuple):
        return filter(callable, value.values() if isinstance(value, dict) else value)
    names = ("__wrapped__",) if isinstance(value, FunctionType | MethodType) else ("__wrapped__", "__call__")
    return [each for name in names if isinstance(each := _attribute(value, name), FunctionType | MethodType)]


def scope_of(value: object) -> tuple[Namespace, list[str]] | None:
    """For a call of one of the user's functions, methods or modules: its body, and the parameters that it gives."""
    skipped = isinstance(value, type) and issubclass(value, torch.autograd.Function)  # Its `ctx`.
    if not isinstance(value, FunctionType | MethodType):
        value = next(iter(_parts(value)), None)
    function: Any = value.__func__ if isinstance(value, MethodType) else value
    if not isinstance(function := inspect.unwrap(function) if callable(function) else None, FunctionType):
        return None
    code = function.__code__
    if not is_users_file(code.co_filename, function.__globals__):
        return None
    if (node := function_at(source_of(code.co_filename), code.co_firstlineno)) is None:
        return None
    names = vars(builtins) | function.__globals__
    names |= dict.fromkeys((*code.co_varnames, *code.co_cellvars, *code.co_freevars), UNKNOWN)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        names[name] = cell.cell_contents if "empty" not in repr(cell) else UNKNOWN
    if isinstance(value, MethodType) and code.co_argcount:
        names[code.co_varnames[0]], skipped = value.__self__, True
    return Namespace(code.co_filename, node, names), list(code.co_varnames[skipped : code.co_argcount])


def _is_kernel(value: object) -> bool:
    """Triton's or C++'s, or something that may hide one: an extension's function, an operator, compiled code."""
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return not _TORCHS_OPERATOR.match(str(value))
    if isinstance(value, BuiltinFunctionType):
        return "pybind11" in repr(value) + str(value.__doc__) or "torch.Tensor" in str(value.__doc__).partition("\n")[0]
    if isinstance(value, FunctionType):
        return hasattr(value, "_torchdynamo_orig_callable")
    return any(each.__name__ in (*_KERNEL_CLASSES, "CustomOpDef") for each in type(value).__mro__)


def _backward_functions(tensor: torch.Tensor) -> Iterator[type]:
    """The `autograd.Function`s that its backward pass calls."""
    nodes, seen = [tensor.grad_fn], set[object]()
    for node in nodes:
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
            yield from [node._forward_cls] if hasattr(node, "_forward_cls") else []


class Launchers:
    """In the user's own files, a call of something that is not known counts as a launch."""

    def __init__(self) -> None:
        self._seen: dict[object, object] = {}

    def in_code(self, nodes: Iterable[ast.AST], scope: Namespace, depth: int = 0) -> bool:
        inner = [each for node in nodes for each in ast.walk(node)]
        owners = {each.value for each in inner if isinstance(each, ast.Attribute)}
        for node in inner:
            value = value_of(node, scope.names)
            if (node not in owners or _is_kernel(value)) and self._is_launcher(value, depth):
                return True
            if isinstance(node, ast.Call) and self._hides_a_launch(node.func, scope, depth):
                return True
        return False

    def _hides_a_launch(self, called: ast.AST, scope: Namespace, depth: int) -> bool:
        while isinstance(called, ast.Subscript):
            called = called.value
        name, owner = getattr(called, "attr", ""), getattr(called, "value", None)
        if name == "backward" and isinstance(tensor := value_of(owner or called, scope.names), torch.Tensor):
            return any(not scope_of(each) or self._is_launcher(each, depth) for each in _backward_functions(tensor))
        if value_of(called, scope.names) is not UNKNOWN or "-packages" in scope.file or SHOWING.fullmatch(name):
            return False
        if name != "backward" and any(hasattr(kind, name) for kind in _PLAIN_TYPES):
            return False
        # A method of what a library has just made, as in `Path(name).touch()`, is that library's.
        maker = value_of(owner.func, scope.names) if isinstance(owner, ast.Call) else UNKNOWN
        return maker is UNKNOWN or maker is super or name == "backward" or scope_of(maker) is not None

    def _is_launcher(self, value: object, depth: int) -> bool:
        key = (id(value.__func__), id(value.__self__)) if isinstance(value, MethodType) else id(value)
        if value is UNKNOWN or isinstance(value, torch.Tensor) or key in self._seen:
            return False
        self._seen[key] = value
        if _is_kernel(value) or any(self._is_launcher(each, depth) for each in _parts(value)):
            return True
        if not isinstance(value, FunctionType | MethodType) or not (found := scope_of(value)):
            return False
        scope, depth = found[0], depth + ("-packages" in found[0].file)
        body = scope.node.body if isinstance(scope.node, ast.FunctionDef) else [scope.node]
        return depth <= _DEPTH_IN_PACKAGES and self.in_code(body, scope, depth)

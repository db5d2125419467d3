"""Which lines and operators of the model each generated kernel comes from."""

import linecache
import os
import re
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

from rooflab.frontends.inductor.patches import Patches
from rooflab.frontends.torch.costs import MODEL_LINES
from rooflab.frontends.triton.compile_errors import family_of, place_of
from rooflab.frontends.triton.sources import CopiedFunction, Generated
from rooflab.isa.places import Place
from rooflab.user_code import calling_line

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_LIBRARY_CALL = re.compile(r" +(?:(buf\d+) = (?:torch|aten|extern_kernels)\.|extern_kernels\..*out=(buf\d+))")
_TORCH = os.path.dirname(torch.__file__) + os.sep


@dataclass
class Provenance:
    """The dictionaries are ordered sets. `users` is the user's own kernel, if the generated one is a copy of it."""

    lines: dict[Place, None] = field(default_factory=dict)
    operators: dict[str, None] = field(default_factory=dict)
    users: Any = None

    def add(self, nodes: Iterable[torch.fx.Node]) -> "Provenance":
        for node in sorted((each for each in nodes if each.op == "call_function"), key=lambda each: each._sort_key):
            frames = _FRAME.findall(node.meta.get("stack_trace") or "")
            if own := [Place(file, int(line)) for file, line in frames if not file.startswith(_TORCH)]:
                self.lines[own[-1]] = None
            operator = node.meta.get("original_aten") or node.target
            if isinstance(operator, torch._ops.OpOverload):
                self.operators[str(operator.overloadpacket)] = None
            elif isinstance(operator, torch._ops.HigherOrderOperator) and "triton_kernel" not in operator.name():
                self.operators[operator.name()] = None
        return self

    def of(self, kernel: Any) -> Generated:
        """Where the whole graph is torch's own code, as `flex_attention` is, the line is the one that calls it."""
        users = {each.__name__: each for each in family_of(self.users)} if self.users else {}
        copies = tuple(
            CopiedFunction(place_of(copy).line, len(copy.src.splitlines()), place_of(users[copy.__name__]))
            for copy in family_of(kernel)
            if copy.__name__ in users
        )
        lines = tuple(self.lines) or (calling_line(),)
        return Generated(place_of(kernel).file, lines, tuple(self.operators), copies)


def _graph_nodes(schedule: Iterable[Any]) -> list[torch.fx.Node]:
    parts = (part for each in schedule if hasattr(each, "get_nodes") for part in each.get_nodes())
    return [origin for part in parts if part.node is not None for origin in part.node.origins]


def _lines_of_library_calls(graph: Any, file: str) -> dict[int, Place]:
    """For each line of the generated Python file that calls one of torch's operators, the model's line."""
    lines = {}
    for number, text in enumerate(linecache.getlines(file), 1):
        if (call := _LIBRARY_CALL.match(text)) and (buffer := graph.name_to_buffer.get(call[1] or call[2])) is not None:
            node = buffer.get_origin_node()
            if found := Provenance().add([node] if node else buffer.origins).lines:
                lines[number] = [*found][-1]
    return lines


class Provenances:
    """One generated kernel may serve several places of a graph, and several graphs."""

    def __init__(self, patches: Patches) -> None:
        self._by_name: dict[str, Provenance] = {}  # Of the graph whose code is being generated.
        self._by_tuner: weakref.WeakKeyDictionary[Any, Provenance] = weakref.WeakKeyDictionary()
        patches.wrap(TritonScheduling, "define_kernel", self._define)
        patches.wrap(PythonWrapperCodegen, "define_user_defined_triton_kernel", self._define_users)
        patches.wrap(GraphLowering, "compile_to_module", self._compile_to_module)

    def __getitem__(self, tuner: Any) -> Provenance:
        return self._by_tuner.setdefault(tuner, Provenance())

    def _define(self, original: Callable[..., str], scheduling: Any, source: str, schedule: Any, kernel: Any) -> str:
        name = original(scheduling, source, schedule, kernel)
        self._by_name.setdefault(name, Provenance()).add(_graph_nodes(schedule))
        return name

    def _define_users(self, original: Callable[..., Any], wrapper: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        defined = original(wrapper, kernel, *args, **kwargs)
        self._by_name.setdefault(defined[0], Provenance(users=kernel)).add(
            _graph_nodes([V.graph.scheduler.current_node])
        )
        return defined

    def _compile_to_module(self, original: Callable[..., Any], graph: Any) -> Any:
        outer, self._by_name = self._by_name, {}
        try:
            module = original(graph)
            for name, found in self._by_name.items():
                if (tuner := getattr(module, name, None)) is not None:
                    known = self[tuner]
                    known.lines |= found.lines
                    known.operators |= found.operators
                    known.users = found.users
            setattr(module, MODEL_LINES, _lines_of_library_calls(graph, module.__file__))
            return module
        finally:
            self._by_name = outer

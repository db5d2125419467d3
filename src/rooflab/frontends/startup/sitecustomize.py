"""Python runs this as it starts, in the child processes of code that has an absent GPU: see ../processes.py.

It loads nothing until the child imports torch or Triton. Then the child gets the same GPU.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


class _AfterImport:
    """An import hook that sees only the first import of torch or Triton, and acts once that is complete."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in ("torch", "triton") or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is None or spec.loader is None:
            sys.meta_path.insert(0, self)
            return None
        if sys._getframe(2).f_code.co_name == "find_spec":  # The caller only asks whether it is installed.
            sys.meta_path.insert(0, self)
        execute = spec.loader.exec_module

        def execute_and_stand_in(module: ModuleType) -> None:
            execute(module)
            sys.path.insert(0, os.path.abspath(os.path.join(_HERE, "..", "..", "..")))
            importlib.import_module("rooflab")  # The parent's own, whatever else is on the path.
            del sys.path[0]
            try:
                importlib.import_module("rooflab.backends.children").join_parent()
            except ImportError as error:  # Another Python's packages. The parent notices that this one has no GPU.
                print(f"rooflab cannot give this process the GPU: {error}", file=sys.stderr)

        spec.loader.exec_module = execute_and_stand_in  # type: ignore[method-assign]
        return spec


if os.environ.get("ROOFLAB_PARENT"):
    sys.meta_path.insert(0, _AfterImport())

# This file hides any other of its name, which must still run.
_hidden = PathFinder.find_spec("sitecustomize", [each for each in sys.path if os.path.abspath(each) != _HERE])
if _hidden and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))

"""Runs a script with one of its kernels under an autotuner of rooflab's, which has other configurations."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from rooflab.backends.runs import BadInput, run_script
from rooflab.errors import RooflabError
from rooflab.hardware.target import current_target
from rooflab.kernels.workload import Config
from rooflab.measure.overrides import configurations

_KEYWORDS = ("num_warps", "num_stages")


def _function_of(kernel: Any) -> Any:
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel


def _offered(kernel: Any, has_dot: bool) -> list[Config]:
    """Only those of the file's `TILES` that are the kernel's own arguments can be set from outside."""
    tiles = _function_of(kernel).__globals__.get("TILES")
    if isinstance(tiles, dict):
        tiles = {name: values for name, values in tiles.items() if name in kernel.arg_names} or None
    try:
        return configurations({"TILES": tiles}, [kernel], has_dot, current_target())
    except RooflabError as error:
        raise BadInput(str(error)) from None


def _tuner(kernel: Any, configs: Sequence[Config]) -> Any:
    """The script's own autotuner keeps its hooks, and the other constants of its first configuration."""
    import triton

    has_tuner = hasattr(kernel, "configs")
    made = []
    for config in configs:
        made.append(each := copy.copy(kernel.configs[0]) if has_tuner else triton.Config({}))
        each.kwargs = each.kwargs | {name: value for name, value in config.items() if name not in _KEYWORDS}
        each.num_warps, each.num_stages = (config[name] for name in _KEYWORDS)
    tuner = copy.copy(kernel) if has_tuner else triton.autotune(made, key=[])(kernel)
    tuner.configs, tuner.cache = made, {}
    return tuner


def run_varied(path: Path, arguments: Sequence[str], name: str, has_dot: bool, only: Config | None) -> None:
    """The kernel with this `name` gets `only` that configuration, or else all that are worth a try."""
    from triton.runtime.jit import KernelInterface

    over_grid, tuners = KernelInterface.__getitem__, dict[int, Any]()

    def varied(kernel: Any, grid: Any) -> Callable[..., Any]:
        if _function_of(kernel).__name__ != name:
            return over_grid(kernel, grid)
        if id(kernel) not in tuners:
            tuners[id(kernel)] = _tuner(kernel, [only] if only else _offered(kernel, has_dot))
        tuner = tuners[id(kernel)]

        def launch(*args: Any, **kwargs: Any) -> Any:
            given, chosen = dict(zip(kernel.arg_names, args, strict=False)) | kwargs, tuner.configs[0].all_kwargs()
            return over_grid(tuner, grid)(**{key: value for key, value in given.items() if key not in chosen})

        return launch

    with mock.patch.object(KernelInterface, "__getitem__", varied):
        run_script(path, arguments)

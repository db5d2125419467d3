"""Launching a user's kernels with other options and tile sizes than their file has, without editing it."""

import ast
import contextlib
import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from rooflab.errors import RooflabError
from rooflab.hardware.target import Target
from rooflab.kernels.workload import Config, combinations, distinct

MOST_CONFIGS = 1000


def launched_kernels(names: Mapping[str, Any], tree: ast.AST) -> dict[str, Any]:
    """The module's kernels that its code launches as `kernel[grid]`; the rest are device functions."""
    indexed = {n.value.id for n in ast.walk(tree) if isinstance(n, ast.Subscript) and isinstance(n.value, ast.Name)}
    return {name: names[name] for name in sorted(indexed) if hasattr(names.get(name), "arg_names")}


class _Overridden:
    def __init__(self, kernel: Any, config: Config, tiles: set[str]) -> None:
        self._kernel = kernel
        self._config = {k: v for k, v in config.items() if k in kernel.arg_names or k not in tiles}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._launch(grid, args, kwargs)

    def _launch(self, grid: Any, args: tuple, kwargs: Config) -> Any:
        kernel, config = self._kernel, dict(self._config)
        for name in kernel.arg_names[: len(args)]:
            if name in config:
                at = kernel.arg_names.index(name)
                args = (*args[:at], config.pop(name), *args[at + 1 :])
        if not hasattr(kernel, "configs"):
            return kernel[grid](*args, **kwargs | config)
        # An autotuner that is left one configuration launches it, hooks included.
        kernel, only = copy.copy(kernel), copy.copy(kernel.configs[0])
        only.num_warps, only.num_stages = config.pop("num_warps"), config.pop("num_stages")
        only.kwargs, kernel.configs = only.kwargs | config, [only]
        return kernel[grid](*args, **{name: value for name, value in kwargs.items() if name not in config})


def _tiles(names: Mapping[str, Any], kernels: Collection[Any]) -> list[Config]:
    """What the file offers: every combination of its `TILES`, or else the tiles of its autotuner."""
    offered = names.get("TILES")
    if offered is None:
        tiles = [config.kwargs for kernel in kernels for config in getattr(kernel, "configs", ())]
        return [tile for at, tile in enumerate(tiles) if tile not in tiles[:at]] or [{}]
    if not isinstance(offered, dict) or not all(isinstance(v, list | tuple | range) and v for v in offered.values()):
        raise RooflabError('TILES must give the values to try for each name, as in TILES = {"BLOCK": [512, 1024]}')
    for name in offered:
        if name not in names and not any(name in kernel.arg_names for kernel in kernels):
            raise RooflabError(f"TILES names {name!r}, which is neither a constant of the file nor a kernel's argument")
    if (count := math.prod(map(len, offered.values()))) > MOST_CONFIGS:
        raise RooflabError(f"TILES has {count:,} combinations, and the limit is {MOST_CONFIGS:,}; offer fewer")
    return combinations(**offered)


def search_space(names: Mapping[str, Any], tree: ast.AST, target: Target) -> list[Config]:
    """For a candidate, whose globals are `names`."""
    if not (kernels := launched_kernels(names, tree)):
        raise RooflabError("tune found no `kernel[grid](...)` launch of a Triton kernel at the top level of the file")
    called = {ast.unparse(node.func).rpartition(".")[2] for node in ast.walk(tree) if isinstance(node, ast.Call)}
    return configurations(names, kernels.values(), not called.isdisjoint(("dot", "dot_scaled")), target)


def configurations(names: Mapping[str, Any], kernels: Collection[Any], has_dot: bool, target: Target) -> list[Config]:
    """The tiles of a file's kernels, crossed with the launch options that can matter to them on `target`."""
    # Stages pipeline the loads that feed a dot, and nothing else.
    stages = ((1, 2) if target.is_amd else (2, 3, 4)) if has_dot else (1,)
    choices = {"num_warps": (2, 4, 8) if has_dot else (1, 2, 4, 8, 16), "num_stages": stages}
    if target.is_amd:
        # It is a ceiling as well as a floor. A Radeon's SIMD holds 16 waves, so there 2 would only throw most away.
        choices["waves_per_eu"] = (0, 2) if target.architecture.is_cdna else (0, 12, 16)
    if has_dot and target.architecture.is_cdna:
        choices["matrix_instr_nonkdim"] = (16, 32)
    configs = [options | tile for tile in _tiles(names, kernels) for options in combinations(**choices)]
    if len(configs) > MOST_CONFIGS:
        raise RooflabError(
            f"that makes {len(configs):,} configurations, and the limit is {MOST_CONFIGS:,}; offer fewer"
        )
    return distinct(configs)


@contextlib.contextmanager
def overridden(names: dict[str, Any], kernels: Mapping[str, Any], config: Config) -> Iterator[None]:
    """Within, the module with these global `names` launches `kernels` with `config`, and has its constants."""
    tiles = set(config) - {"num_warps", "num_stages", "waves_per_eu", "matrix_instr_nonkdim", "kpack"}
    changes = {name: config[name] for name in tiles if name in names}
    changes |= {name: _Overridden(kernel, config, tiles) for name, kernel in kernels.items()}
    before = {name: names[name] for name in changes}
    names.update(changes)
    try:
        yield
    finally:
        names.update(before)

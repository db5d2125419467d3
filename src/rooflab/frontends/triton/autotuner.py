"""Lets Triton's own autotuner run, with its keys, pruning and hooks. Only its timer is replaced."""

import functools
import inspect
import itertools
import math
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from rooflab.frontends.stand_in import StandIn, Tuning
from rooflab.frontends.triton.call import Call, plain, shown, tensor_of
from rooflab.frontends.triton.compared import Compared

# Every configuration that runs gets this time, so the first of them wins.
_TIME_MS = 1000.0


@dataclass
class _Searched:
    """The configurations that could run for one key, and what they were compared on."""

    compared: Compared
    configs: list[Any] = field(default_factory=list)


@dataclass
class _Search:
    """One call of an autotuner. `timing` is the configuration whose timing run is under way."""

    tuner: Any
    number: Hashable
    searched: _Searched
    again: bool = False
    tuning: Tuning | None = None
    timing: Any = None


class Autotuners:
    """`run` and `bench` take the place of `Autotuner.run` and `Autotuner._bench`, and call them."""

    def __init__(self, stand_in: StandIn) -> None:
        from triton.runtime import Autotuner

        self._stand_in, self._run, self._bench = stand_in, *map(inspect.unwrap, (Autotuner.run, Autotuner._bench))
        self._originals: dict[int, tuple[Any, dict, bool]] = {}
        self._searched: dict[Hashable, _Searched] = {}
        self._search: _Search | None = None
        self._numbers = itertools.count()

    def put_back(self) -> None:
        for tuner, cache, cache_results in self._originals.values():
            tuner.cache, tuner.cache_results = cache, cache_results

    def _new_search(self, tuner: Any, searched: _Searched) -> _Search:
        # The numbers of a child process must differ from its parent's.
        return _Search(tuner, os.getpid() * 10**9 + next(self._numbers), searched)

    def run(self, tuner: Any, *args: Any, **kwargs: Any) -> Any:
        with self._stand_in.lock:
            if len(tuner.configs) < 2:
                return self._run(tuner, *args, **kwargs)
            if id(tuner) not in self._originals or not self._stand_in.remembers_winners:
                # No winner of a real card is used, and none of these is saved for one.
                self._originals.setdefault(id(tuner), (tuner, tuner.cache, tuner.cache_results))
                tuner.cache, tuner.cache_results = {}, False
            named = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
            dtypes = [value.dtype for value in named.values() if hasattr(value, "dtype")]
            key = id(tuner), repr([plain(named.get(name)) for name in tuner.keys]), repr(dtypes)
            searched = self._searched.setdefault(key, _Searched(Compared(self._stand_in)))
            size = repr([_size_of(named[name]) for name in tuner.arg_names if name in named])
            try:
                if searched.compared.add(size, named) and tuner.cache and len(searched.configs) > 1:
                    self._compare_again(tuner, searched, args, kwargs)
                self._search = self._new_search(tuner, searched)
                return self._run(tuner, *args, **kwargs)
            finally:
                self._end_search()

    def _compare_again(self, tuner: Any, searched: _Searched, args: tuple, kwargs: dict[str, Any]) -> None:
        """On a card any configuration may win, and it then serves every later call with its key."""
        self._search = replace(self._new_search(tuner, searched), again=True)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        for config in list(searched.configs):
            self.bench(tuner, *args, config=config, **kwargs)
        self._end_search()

    def _end_search(self) -> None:
        search, self._search = self._search, None
        if search and search.tuning:
            search.tuning.finish(None)

    def bench(self, tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        with self._stand_in.lock:
            if not self._search or self._search.tuner is not tuner:  # A subclass with a `run` of its own.
                self._end_search()
                self._search = self._new_search(tuner, _Searched(Compared(self._stand_in)))
            search = self._search
            if search.tuning is None:
                named = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
                configs = search.searched.configs if search.again else tuner.prune_configs(kwargs)
                compilations = [functools.partial(_compile, tuner, each, args, kwargs) for each in configs]
                search.tuning = self._stand_in.tuning(named, compilations, search.again)
            timer = vars(tuner).get("do_bench")
            tuner.do_bench, search.timing = functools.partial(self._time, search, search.tuning), config
            try:
                return self._bench(tuner, *args, config=config, **kwargs)
            finally:
                search.timing = None
                del tuner.do_bench
                if timer:
                    tuner.do_bench = timer

    def _time(self, search: _Search, tuning: Tuning, timing_run: Callable[[], object], **_: object) -> list[float]:
        if not tuning.time(timing_run):
            return [math.inf] * 3
        if not any(each is search.timing for each in search.searched.configs):
            search.searched.configs.append(search.timing)
        return [_TIME_MS] * 3

    def launch(self, call: Call) -> Any:
        """Any launch: a timing run, the winner's, or one that no autotuner makes. A hook may make one of those."""
        search = self._search
        if search is None or call.kernel is not _kernel_of(search.tuner) or call.grid is None:
            return self._stand_in.launch(call)
        config = search.timing or getattr(search.tuner, "best_config", None)
        settings = {name: plain(value) for name, value in config.all_kwargs().items()} if config else call.config
        call = replace(call, autotune={"call": search.number, "configs": len(search.tuner.configs), "config": settings})
        if search.timing:
            search.searched.compared.learn(call, binary := self._stand_in.launch(replace(call, is_timing_run=True)))
            return binary
        if not search.tuning:
            return self._stand_in.launch(call)
        self._search = None
        return search.tuning.finish(call)


def is_skipped_by_tuner(error: BaseException) -> bool:
    """Whether Triton's autotuner goes on to the next configuration after this."""
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import OutOfResources, PTXASError

    return isinstance(error, OutOfResources | CompileTimeAssertionFailure | PTXASError)


def _size_of(value: object) -> object:
    """What an argument says of the launch's size and layout. A float says nothing."""
    tensor = tensor_of(value)
    return None if isinstance(value, float) else (shown(value), tensor is not None and tensor.stride())


def _kernel_of(tuner: Any) -> Any:
    """The JITFunction under an autotuner and any heuristics."""
    while not hasattr(tuner, "params"):
        tuner = tuner.fn
    return tuner


def _compile(tuner: Any, config: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    if config.pre_hook:  # It may set a descriptor's block shape, which is compiled in.
        config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
    tuner.fn.run(*args, **(kwargs | config.all_kwargs() | {"warmup": True}))

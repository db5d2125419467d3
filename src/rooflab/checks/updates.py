"""Recognises a store that completes `x[i] += y`. Lanes that share an `i` lose all but one of their updates."""

import itertools
import re

from rooflab.emulator.code import Code
from rooflab.emulator.dataflow import Dataflow, Use

_ADDS = re.compile(r"v_(dual_|pk_)?(add|sub|fma|mad|lshl_add)")
_CONVERTS = re.compile(r"v_(dual_)?(mov|cvt|lshlrev|and|bfe|perm)_")
_MOST_STEPS = 24


def _address_uses(dataflow: Dataflow, store: int) -> list[Use]:
    """An LDS instruction reads its address first."""
    return dataflow.address_uses(store) or dataflow.uses(store)[:1]


def updated_loads(code: Code, store: int) -> frozenset[int]:
    """The loads that this store's data comes from by adding to them."""
    found = code.memo.setdefault("updated loads", {})
    if store not in found:
        dataflow, loads = Dataflow.of(code), set()
        work = [(use, False) for use in dataflow.uses(store) if use not in _address_uses(dataflow, store)]
        for use, is_sum in itertools.islice(work, _MOST_STEPS):
            for writer in dataflow.definitions(use):
                step = dataflow.steps[writer]
                if step.decoded.effect == "load" and is_sum:
                    loads.add(writer)
                elif _ADDS.match(step.name) or _CONVERTS.match(step.name):
                    work += [(each, is_sum or bool(_ADDS.match(step.name))) for each in dataflow.uses(writer)]
        found[store] = frozenset(loads)
    return found[store]


def is_scatter(code: Code, store: int) -> bool:
    """Whether its addresses come from values that each lane has loaded from global memory."""
    dataflow = Dataflow.of(code)
    return any(
        dataflow.steps[index].decoded.is_global_load for index in dataflow.sources(_address_uses(dataflow, store))
    )

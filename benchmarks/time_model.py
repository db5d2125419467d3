"""Score the time model on the published times of data/timings.csv, with whole shapes left out of each fit.

    python benchmarks/time_model.py [--cache FILE] [--no-fit]

It prints the errors of each set, and the constants of a fit to all rows, for src/rooflab/predict/constants.py.
"""

import argparse
import csv
import gc
import pickle
import zlib
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rooflab.files import bundled
from rooflab.hardware import find_gpu
from rooflab.predict import TERMS, caches, model, steps
from rooflab.predict.card import Card
from rooflab.predict.constants import CONSTANTS, SPREAD, TIMER_US, UNFITTED

FOLDS = 4
# Moving a constant to e times its unfitted value must gain this much of the mean error.
PRIOR = 0.005


@dataclass
class Case:
    row: dict
    work: object

    def __post_init__(self):
        self.card, self.family = Card.of(find_gpu(self.row["gpu"])), self.work.architecture.family
        self.path, self.published = steps.schedule_of(self.work), float(self.row["time_us"])
        self.flows = caches.traffic(self.work, self.card, self.row["cache"] == "warm")
        looping = (self.work.instructions[index] for run, repeats in self.work.path if repeats > 1 for index in run)
        self.spills = any(each.decoded.is_scratch for each in looping)
        self.fold = zlib.crc32(self.row["shape"].encode()) % FOLDS

    def timed(self, constants, terms=TERMS, factor=1):
        us = model.time_schedule(self.work, self.path, self.flows, self.card, constants, terms).us
        return us * factor + TIMER_US[self.row["timer"]]


def dry_runs(rows):
    import timed_kernels

    from rooflab.backends import compile_launches

    # Rows of one configuration share their code, which is decoded once if they follow one another.
    order = sorted(rows, key=lambda row: (row["gpu"], row["dtype"], row["config"]))
    works = {id(row): compile_launches(timed_kernels.launch, row, gpu=row["gpu"])[0].work for row in order}
    return [works[id(row)] for row in rows]


def fit(cases, family):
    """Gauss-Newton on the logarithms of the constants, reweighted to minimise the mean of the sets' mean errors."""
    start, names = UNFITTED[family], CONSTANTS[family].fitted
    sets = [case.row["set"] for case in cases]
    weights = np.array([1 / sets.count(name) / len(set(sets)) for name in sets])

    def constants(x):
        return replace(
            start, **{name: getattr(start, name) * np.exp(each).item() for name, each in zip(names, x, strict=True)}
        )

    def errors(x):
        chosen = constants(x)
        return np.log([case.timed(chosen) / case.published for case in cases])

    x = np.zeros(len(names))
    for _ in range(5):
        now, step = errors(x), np.zeros(len(names))
        slopes = np.transpose([(errors(x + 0.1 * axis) - now) / 0.1 for axis in np.eye(len(names))])
        for _ in range(20):
            weighted = slopes.T * weights / np.maximum(abs(now + slopes @ step), 0.03)
            damping = (2 * PRIOR + 0.02) * np.eye(len(names))
            step = -np.linalg.solve(weighted @ slopes + damping, weighted @ now + 2 * PRIOR * x)
        x += step
    return constants(x)


def grouped(cases, *columns):
    groups = defaultdict(list)
    for case in cases:
        groups[tuple(case.row[column] for column in columns)].append(case)
    return groups


def score(cases, predicted):
    """Each set's mean error, and the share of the best speed that each shape's first-ranked configuration has."""
    errors = {
        name: np.mean([abs(predicted[id(case)] / case.published - 1) for case in members])
        for (name,), members in grouped(cases, "set").items()
    }
    shares = [
        min(case.published for case in rivals) / min(rivals, key=lambda case: predicted[id(case)]).published
        for rivals in grouped(cases, "set", "kernel", "shape", "dtype", "timer").values()
        if len(rivals) > 1
    ]
    return errors, np.mean(shares)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, help="keep the dry runs in this file; delete it to repeat them")
    parser.add_argument("--no-fit", action="store_true", help="score the constants as they are, which saw every row")
    options = parser.parse_args()
    gc.set_threshold(50_000, 20, 100)
    with open(bundled("data") / "timings.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    works = pickle.loads(options.cache.read_bytes()) if options.cache and options.cache.exists() else dry_runs(rows)
    if options.cache:
        options.cache.write_bytes(pickle.dumps(works))
    cases = [Case(row, work) for row, work in zip(rows, works, strict=True)]

    used = {id(case): CONSTANTS[case.family] for case in cases}
    for family in () if options.no_fit else dict.fromkeys(case.family for case in cases):
        members = [case for case in cases if case.family == family]
        whole = fit(members, family)
        print(family, ", ".join(f"{name}={getattr(whole, name):.3g}" for name in CONSTANTS[family].fitted), flush=True)
        for fold in range(FOLDS):
            constants = fit([case for case in members if case.fold != fold], family)
            used |= {id(case): constants for case in members if case.fold == fold}

    print(f"{'':14}", *(f"{name:>14}" for (name,) in grouped(cases, "set")), "  mean  first-ranked")
    models = {
        f"+ {TERMS[count - 1]}" if count else "roofline": (used, TERMS[:count]) for count in range(len(TERMS) + 1)
    }
    models["all, unfitted"] = {id(case): UNFITTED[case.family] for case in cases}, TERMS
    for label, (chosen, terms) in models.items():
        errors, share = score(cases, {id(case): case.timed(chosen[id(case)], terms) for case in cases})
        print(
            f"{label:14}",
            *(f"{error:14.1%}" for error in errors.values()),
            f"{np.mean([*errors.values()]):6.1%} {share:6.1%}",
        )

    unspilled = [case for case in cases if not case.spills]
    errors, _ = score(unspilled, {id(case): case.timed(used[id(case)]) for case in unspilled})
    print(
        f"Of the {len(unspilled)} rows whose code has no spill in a loop:", *(f"{k} {v:.1%}" for k, v in errors.items())
    )

    def is_inside(case):
        low, high = (case.timed(used[id(case)], factor=SPREAD**side) for side in (-1, 1))
        return low <= case.published <= high

    inside = [[is_inside(case) for case in members] for members in grouped(cases, "set").values()]
    print(
        f"{'in the range':14}", *(f"{np.mean(each):14.0%}" for each in inside), f"{np.concatenate(inside).mean():6.0%}"
    )


if __name__ == "__main__":
    main()

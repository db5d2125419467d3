"""Fit the time model to the published times of data/timings.csv, and score it with each family of kernels left out.

    python benchmarks/time_model.py --cache FOLDER --binaries FOLDER [--store]

Each run adds the dry runs that it can make to the cache. A Triton row needs the version in its `compiled_by`, so run it
once with each. When the cache is complete, it prints the constants for src/rooflab/predict/constants.py and the tables
of book/manual/predict.md. `--store` also writes the predictions to data/timings.csv.
"""

import argparse
import csv
import gc
import hashlib
import json
import pickle
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import timed_binaries
import triton

from rooflab.hardware import find_gpu
from rooflab.predict import TERMS, caches, model, published, steps
from rooflab.predict.card import Card
from rooflab.predict.constants import CONSTANTS, TIMER_US, start_of

# Moving a constant to e times its unfitted value must gain this much of the mean error.
PRIOR = 0.005
ITERATIONS = 6


def cached(row, cache):
    launch = [row[column] for column in ("gpu", "kernel", "shape", "dtype", "config", "compiled_by")]
    return cache / f"{row['set']}-{hashlib.sha256(repr(launch).encode()).hexdigest()[:16]}.pickle"


def dry_runs(row, binaries):
    """The work of each of the row's launches. None if it needs another Triton, or binaries that were not given."""
    if row["kernel"] in timed_binaries.LAUNCHERS:
        if "file" in json.loads(row["config"]) and not binaries:
            return None
        return [result.prediction.work for result in timed_binaries.results(row, binaries)]
    if not triton.__version__.startswith(f"{row['compiled_by']}."):
        return None
    import timed_kernels

    from rooflab.backends import compile_launches

    return [launch.work for launch in compile_launches(timed_kernels.launch, row, gpu=row["gpu"])]


class Case:
    def __init__(self, row, works):
        self.row, self.card = row, Card.of(find_gpu(row["gpu"]))
        self.launches = [
            (work, steps.schedule_of(work), caches.traffic(work, self.card, row["cache"] == "warm")) for work in works
        ]

    def us(self, constants, terms=TERMS):
        return sum(model.time_schedule(*each, self.card, constants, terms).us for each in self.launches)


def errors_of(cases, constants):
    timed = [case.us(constants) + TIMER_US[case.row["timer"]] for case in cases]
    return np.log(np.divide(timed, [float(case.row["time_us"]) for case in cases]))


def improved(x, errors, slopes, families):
    """One step of Gauss-Newton, reweighted for the mean absolute error. A family of n rows counts as √n."""
    counts, step = Counter(families), np.zeros(len(x))
    weights = np.array([counts[family] ** -0.5 for family in families])
    for _ in range(20):
        weighted = slopes.T * weights / weights.sum() / np.maximum(abs(errors + slopes @ step), 0.03)
        damping = (2 * PRIOR + 0.02) * np.eye(len(x))
        step = -np.linalg.solve(weighted @ slopes + damping, weighted @ errors + 2 * PRIOR * x)
    return x + step


def fit(cases, start, names):
    """The constants that fit all the cases, and by family those that fit the other families."""
    families = np.array([case.row["family"] for case in cases])

    def constants(x):
        return replace(start, **{name: getattr(start, name) * np.exp(x[n]).item() for n, name in enumerate(names)})

    whole = np.zeros(len(names))
    for _ in range(ITERATIONS if names else 0):
        now = errors_of(cases, constants(whole))
        slopes = np.transpose(
            [(errors_of(cases, constants(whole + 0.1 * axis)) - now) / 0.1 for axis in np.eye(len(names))]
        )
        whole = improved(whole, now, slopes, families)
    without = {}
    for family in dict.fromkeys(families):
        # Slopes take most of the time, so these fits borrow them.
        x, kept = np.zeros(len(names)), families != family
        others = [case for case in cases if case.row["family"] != family]
        for _ in range(ITERATIONS if others and names else 0):
            x = improved(x, errors_of(others, constants(x)), slopes[kept], families[kept])
        without[family] = constants(x)
    return constants(whole), without


def predict_all(cases):
    """Fills in each row's floor, and its predictions with its family left out and with every row fitted."""
    fits = {}
    for architecture, shipped in CONSTANTS.items():
        members = [case for case in cases if published.architecture_of(case.row) == architecture]
        whole, without = fit(members, start_of(architecture, fits), shipped.fitted)
        rounded = {name: float(f"{getattr(whole, name):.3g}") for name in shipped.fitted}
        fits[architecture] = replace(whole, **rounded)
        print(f"{architecture!r}: {rounded},", flush=True)
        for case in members:
            times = case.us(whole, ()), case.us(without[case.row["family"]]), case.us(fits[architecture])
            case.row |= {name: f"{us:.4g}" for name, us in zip(published.MODELLED, times, strict=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cache", type=Path, required=True, help="keeps the dry runs; empty it to repeat them")
    parser.add_argument("--binaries", type=Path, help="has the code objects that the rows name")
    parser.add_argument("--store", action="store_true", help="write the predictions to data/timings.csv")
    options = parser.parse_args()
    gc.set_threshold(50_000, 20, 100)
    rows = published.timings()
    options.cache.mkdir(parents=True, exist_ok=True)
    # Rows of one configuration share their code, which is decoded once if they follow one another.
    for row in sorted(rows, key=lambda row: (row["gpu"], row["dtype"], row["config"])):
        if not (path := cached(row, options.cache)).exists() and (works := dry_runs(row, options.binaries)):
            if not all(works):
                raise SystemExit(f"the dry run stopped for {row['set']} {row['shape']} {row['config']}")
            path.write_bytes(pickle.dumps(works))
    if missing := Counter(row["compiled_by"] for row in rows if not cached(row, options.cache).exists()):
        needs = (f"{n} rows need {f'Triton {version}' if version else '--binaries'}" for version, n in missing.items())
        raise SystemExit(f"the cache is not complete: {'; '.join(needs)}")

    predict_all([Case(row, pickle.loads(cached(row, options.cache).read_bytes())) for row in rows])
    for table in published.tables(rows):
        print("", *table, sep="\n")
    if options.store:
        with open(published.TIMINGS, "w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()

"""The default configurations on AMD, at the shapes of model_shapes.py. It needs no GPU.

    python benchmarks/amd_defaults.py [--gpu TARGET ...] [--every N] [--search N]

Each default is compiled and dry-run, and must be clean. With --search, its predicted time is also set beside the best
in the kernel's search space.
"""

import argparse
import math
import multiprocessing
import statistics

from model_shapes import WORKS, Case, draw_cases

from rooflab.backends import compile_launches
from rooflab.hardware import AMD_TARGETS, example_gpu
from rooflab.hardware.target import Target
from rooflab.kernels import find_workload
from rooflab.kernels.workload import DTYPES, Config, size_label
from rooflab.measure.benchmark import prediction
from rooflab.process import usable_cores


def examine(case: Case, target: str, config: Config | None = None) -> tuple[float, list[str]]:
    """The predicted time, and what keeps the code from being clean."""
    launcher = find_workload(case.kernel).launcher
    launches = compile_launches(launcher, gpu=target, config=config, **case.inputs(device="meta"))
    faults = [each.rule for launch in launches for each in launch.findings if each.severity == "error"]
    faults += ["spills" for launch in launches if launch.spills]
    faults += ["slow matrix instruction" for launch in launches if launch.full_rate is False]
    faults += ["narrow loads"] if launches[0].load_bits != 128 else []
    predicted_us = prediction(launches).get("predicted_us")
    # Only a dry run that reached its end gives a prediction, and only then has the sanitizer seen the whole path.
    return (predicted_us, faults) if predicted_us else (math.inf, [*faults, "no whole dry run"])


def judge(job: tuple[Case, str, bool]) -> tuple[list[str], float | None]:
    """The default's faults, and its time as a multiple of the best clean configuration's."""
    case, target, search = job
    default_us, faults = examine(case, target)
    if not search:
        return faults, None
    space = find_workload(case.kernel).search_space(Target.of(example_gpu(target)), case.shape, DTYPES["bf16"])
    others = [examine(case, target, config) for config in space]
    return faults, default_us / min([default_us, *(us for us, unclean in others if not unclean)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", action="append", choices=AMD_TARGETS, help="by default all seven")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth shape of each work")
    parser.add_argument("--search", type=int, default=0, metavar="N", help="search the first N of those")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    cases = draw_cases(options.seed)
    jobs = [
        (case, target, at < options.search)
        for work in WORKS
        for at, case in enumerate([case for case in cases if case.work == work][:: options.every])
        for target in options.gpu or AMD_TARGETS
    ]
    found = []
    with multiprocessing.get_context("spawn").Pool(usable_cores()) as pool:
        for (case, target, _), (faults, ratio) in zip(jobs, pool.imap(judge, jobs), strict=True):
            found.append((faults, ratio))
            searched = f", {ratio:.2f} times the best's time" if ratio else ""
            print(
                f"{target} {case.kernel} {size_label(case.shape)}: {', '.join(faults) or 'clean'}{searched}", flush=True
            )
    unclean, ratios = sum(bool(faults) for faults, _ in found), [ratio for _, ratio in found if ratio]
    print(f"{len(jobs) - unclean} of {len(jobs)} are clean")
    if ratios:
        print(f"{len(ratios)} searched: mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")
    raise SystemExit(unclean > 0)


if __name__ == "__main__":
    main()

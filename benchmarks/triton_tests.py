"""Runs a seeded sample of Triton's own language tests on the emulator, and prints the pass rate for each target.

    python benchmarks/triton_tests.py path/to/triton --gpu gfx942 --gpu gfx1201

The folder is a checkout of Triton or of triton-cpu. Each test function's cases are shuffled, and taken until three
have launched a kernel. A case counts if it launches one. Those that fail, or in which the sanitizer finds an error,
are listed.
"""

import argparse
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from rooflab.backends import emulated
from rooflab.hardware.target import current_target
from rooflab.launch import Launch

FILES = ("test_core.py", "test_standard.py", "test_random.py", "test_conversions.py", "test_libdevice.py")
# A function whose cases are nearly all for other hardware is given up after this many.
MOST_TRIES = 200
# A case that is still launching after this much processor time is stopped, and does not pass.
MOST_SECONDS = 20


class Sample:
    """A pytest plugin."""

    def __init__(self, cases: int, seed: int) -> None:
        self.cases, self.seed, self.deadline = cases, seed, 0.0
        self.launches: list[Launch] = []
        self.tried, self.launched, self.counts = Counter[str](), Counter[str](), Counter[str]()
        self.lines: list[str] = []

    def keep(self, launch: Launch) -> None:
        self.launches.append(launch)
        if len(self.launches) > 2 and time.process_time() > self.deadline:
            pytest.fail(f"stopped after {MOST_SECONDS} s and {len(self.launches)} launches, with no wrong value so far")

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.lines.append(f"not loaded: {report.longrepr}")

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        random.Random(self.seed).shuffle(items)
        items.sort(key=lambda item: (item.path, item.originalname))

    def pytest_runtest_protocol(self, item: Any) -> bool | None:
        function = item.nodeid.partition("[")[0]
        self.tried[function] += 1
        self.launches.clear()
        self.deadline = time.process_time() + MOST_SECONDS
        return True if self.launched[function] >= self.cases or self.tried[function] > MOST_TRIES else None

    def pytest_runtestloop(self, session: Any) -> bool:
        for item in session.items:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Iterator[None]:
        report = yield
        ran = [launch for launch in self.launches if not launch.error]
        if call.when == "call" and not report.skipped:
            errors = {
                f"{each.rule}: {each.message}" for one in ran for each in one.findings if each.severity == "error"
            }
            outcome = "no launch" if not ran else "failed" if report.failed else "sanitizer" if errors else "passed"
            self.counts[outcome] += 1
            self.launched[item.nodeid.partition("[")[0]] += bool(ran) or report.failed
            if report.failed or errors:
                why = " ".join(call.excinfo.exconly().split())[:240] if report.failed else ""
                self.lines.append(f"{outcome}: {item.name}: {why} {'; '.join(sorted(errors))[:400]}")
            print(
                f"{outcome} {call.duration:.1f} s {item.name}",
                *self.lines[-1:] * (report.failed or bool(errors)),
                file=sys.__stderr__,
                flush=True,
            )
        return report


def run(folder: Path, gpu: str, cases: int, seed: int, more: list[str]) -> None:
    sample = Sample(cases, seed)
    with emulated(gpu, sample.keep):
        import triton
        from triton import _internal_testing

        # Tests of another version ask about hardware that this Triton does not know.
        for name in ("is_cpu", "is_hip_gfx1250"):
            vars(_internal_testing).setdefault(name, lambda: False)
        for name, prefix in {"is_hip_rdna3": "gfx11", "is_hip_rdna4": "gfx120"}.items():
            vars(_internal_testing).setdefault(name, lambda prefix=prefix: current_target().arch.startswith(prefix))
        tests = folder / "python" / "test" / "unit" / "language"
        paths = [] if any(word.endswith(".py") for word in more) else [str(tests / name) for name in FILES]
        pytest.main(
            [
                *paths,
                "-p",
                "no:cacheprovider",
                "-p",
                "no:terminal",
                "-c",
                "",
                "--capture=sys",
                f"--rootdir={folder}",
                *more,
            ],
            [sample],
        )
    print(*sample.lines, sep="\n")
    if any(line.startswith("not loaded") for line in sample.lines):
        sys.exit(1)
    launched = sample.counts.total() - sample.counts["no launch"]
    right = sample.counts["passed"] + sample.counts["sanitizer"]
    print(
        f"{gpu}, Triton {triton.__version__}, {len(+sample.launched)} test functions: {right} of {launched} cases "
        f"that launch pass ({right / max(launched, 1):.1%}); the sanitizer objects to {sample.counts['sanitizer']}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gpu", action="append", help="default: gfx942, gfx950, gfx1100 and gfx1201")
    parser.add_argument("--cases", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options, more = parser.parse_known_args()
    gpus = options.gpu or ["gfx942", "gfx950", "gfx1100", "gfx1201"]
    if len(gpus) == 1:
        run(options.folder, gpus[0], options.cases, options.seed, more)
        return
    for gpu in gpus:  # The tests look at the GPU once, as they load.
        settings = [f"--gpu={gpu}", f"--cases={options.cases}", f"--seed={options.seed}"]
        subprocess.run([sys.executable, __file__, str(options.folder), *settings, *more], check=True)


if __name__ == "__main__":
    main()

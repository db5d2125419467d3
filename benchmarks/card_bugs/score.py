"""Score the sanitizer on public bugs that AMD cards showed.

    python benchmarks/card_bugs/score.py [NAME ...]

Each row of bugs.csv has a script or a HIP program of its name, which is right with `--fixed`.
README.md says how they were chosen. A run of all of them is stored in score.json.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
MARKS = {".py": "# fault", ".hip": "// fault"}
LANGUAGES = {".py": "Triton", ".hip": "HIP"}
CAUGHT, NO_LINE, MISSED = OUTCOMES = "caught with its line", "failed without a line", "missed"
# These say that the kernel did not run, and nothing about its bug.
NOT_RUN = {"compile-error", "lds-overflow", "too-many-threads", "launch-refused", "unsupported-instruction"}


def environment_for(triton):
    """The Makefile installs the other Tritons inside the virtual environment."""
    if triton == "any" or version("triton").startswith(f"{triton}."):
        return os.environ
    folder = Path(sys.prefix, f"triton-{triton}")
    if not folder.is_dir():
        sys.exit(f"{folder} is missing: `make test-triton-{triton}` installs it")
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def reproducer(bug):
    [path] = (each for suffix in MARKS if (each := HERE / f"{bug['name']}{suffix}").exists())
    return path


def report_on(bug, *arguments):
    command = [sys.executable, "-m", "rooflab", bug["command"], reproducer(bug), "--gpu", bug["gpu"]]
    done = subprocess.run(
        [*command, "--json", "--", *arguments], env=environment_for(bug["triton"]), capture_output=True, text=True
    )
    if not done.stdout:
        sys.exit(f"{bug['name']} gave no report:\n{done.stderr}")
    return json.loads(done.stdout)


def errors_of(report):
    """`nan-source` is only a warning, but it is given only after a failure, and names its line."""
    findings = (each for launch in report["launches"] for each in launch["findings"])
    return [each for each in findings if each["severity"] == "error" or each["rule"] == "nan-source"]


def is_on_target(bug, error):
    """Any line of the kernel will do for a compiler's bug, since none of them is wrong."""
    script = reproducer(bug)
    if Path(error["file"]).resolve() != script:
        return False
    line = script.read_text("utf-8").splitlines()[error["line"] - 1]
    return bug["fault_in"] == "compiler" or MARKS[script.suffix] in line


def score(bug):
    report, twin = report_on(bug), report_on(bug, "--fixed")
    errors = errors_of(report)
    on_target = [each for each in errors if is_on_target(bug, each)]
    if not report["launches"] or any(each["rule"] in NOT_RUN for each in errors):
        outcome = MISSED
    elif on_target:
        outcome = CAUGHT
    else:
        outcome = NO_LINE if report["outcome"] == "failed" else MISSED
    return {
        "name": bug["name"],
        "language": LANGUAGES[reproducer(bug).suffix],
        "known": bug["known"] == "yes",
        "triton": report["triton"],
        "outcome": outcome,
        "rules": sorted({each["rule"] for each in on_target or errors}),
        "twin_passes": twin["passed"],
    }


def totals_of(rows):
    counts = Counter(row["outcome"] for row in rows)
    twins = sum(row["twin_passes"] for row in rows)
    return {"bugs": len(rows), **{outcome: counts[outcome] for outcome in OUTCOMES}, "twins that pass": twins}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="score only these bugs, and store nothing")
    names = parser.parse_args().names
    bugs = {bug["name"]: bug for bug in csv.DictReader((HERE / "bugs.csv").read_text("utf-8").splitlines())}
    if unknown := set(names) - set(bugs):
        parser.error(f"bugs.csv has no {', '.join(sorted(unknown))}")

    rows = []
    for name in names or bugs:
        rows.append(row := score(bugs[name]))
        age, twin = "known" if row["known"] else "new", "passes" if row["twin_passes"] else "FAILS"
        print(f"{name:22} {age:5}  twin {twin:6}  {row['outcome']:21}  {', '.join(row['rules'])}".rstrip(), flush=True)

    totals = {
        "new": totals_of([row for row in rows if not row["known"]]),
        "known": totals_of([row for row in rows if row["known"]]),
        **{each: totals_of([row for row in rows if row["language"] == each]) for each in LANGUAGES.values()},
        "all": totals_of(rows),
    }
    print()
    for group, counts in totals.items():
        print(f"{group:6}  " + ", ".join(f"{count} {what}" for what, count in counts.items()))
    if not names:
        lines = ",\n".join(json.dumps(row) for row in rows)
        (HERE / "score.json").write_text(f'{{"totals": {json.dumps(totals)}, "rows": [\n{lines}\n]}}\n', "utf-8")
    return 0 if all(row["twin_passes"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Run PyTorch's whole operator suite on 2 and 3 ranks and a 2x2 mesh, and write the table in docs/operators.md.

Each operator's outcome is kept in build/conformance as it finishes, so a run that is stopped goes on where it was.
"""

import argparse
import dataclasses
import json
import sys
import textwrap
from pathlib import Path

from tests.conformance.suite import operator_names, run_operator
from tests.pool import Pool, RankError

ROOT = Path(__file__).resolve().parents[2]
PAGE, RESULTS = ROOT / "docs" / "operators.md", ROOT / "build" / "conformance"
MARK = "<!-- `make conformance` writes what follows. -->"
JOBS = {2: "2 ranks", 3: "3 ranks", 4: "2x2 mesh"}
# For each operator: how many samples run, and how many of those in every placement. More ranks than cores are slow.
EFFORT = {2: (None, 16), 3: (10, 2), 4: (10, 2)}


def run_job(size, effort):
    path = RESULTS / f"{size}.json"
    outcomes = json.loads(path.read_text()) if path.exists() else {}
    pool = Pool(size)
    try:
        for name in pool.run(operator_names)[0]:
            if name in outcomes:
                continue
            try:
                outcomes[name] = dataclasses.asdict(pool.run(run_operator, (name, *effort), timeout=900)[0])
            except RankError as error:
                outcomes[name] = {"checks": 1, "fallbacks": 0, "errors": [], "wrong": [f"hung or crashed: {error}"]}
                pool.close()
                pool = Pool(size)
            for kind in ("wrong", "errors"):
                for text in outcomes[name][kind][:1]:
                    print(f"{JOBS[size]}: {name}: {kind}: {text}", flush=True)
            path.write_text(json.dumps(outcomes))
    finally:
        pool.close()
    return outcomes


def verdict(outcomes):
    for kind, label in (
        ("wrong", "Silently wrong"),
        ("errors", "Clear error"),
        ("fallbacks", "Right, by the fallback"),
    ):
        if any(outcome[kind] for outcome in outcomes):
            return label
    return "Right, by a rule" if any(outcome["checks"] for outcome in outcomes) else None


def table(jobs):
    labels = ["Right, by a rule", "Right, by the fallback", "Clear error", "Silently wrong"]
    overall = {name: verdict([job[name] for job in jobs.values()]) for name in jobs[2]}
    columns = [*([verdict([outcome]) for outcome in job.values()] for job in jobs.values()), list(overall.values())]
    checks = [sum(outcome["checks"] for outcome in job.values()) for job in jobs.values()]
    lines = [f"| Operators | {' | '.join(JOBS.values())} | All three |", "| --- |" + " ---: |" * 4]
    lines += [f"| {label} | {' | '.join(str(column.count(label)) for column in columns)} |" for label in labels]
    lines += [f"| Comparisons made | {' | '.join(f'{count:,}' for count in (*checks, sum(checks)))} |"]
    for label in [*labels, None]:
        if names := sorted(name for name, found in overall.items() if found == label):
            title = label or "Not run: no dense tensor among the operands, or no CPU kernel"
            lines += ["", f"### {title}", "", textwrap.fill(", ".join(f"`{name}`" for name in names), 120)]
    return "\n".join(lines), overall


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume", action="store_true", help="keep the outcomes of an earlier run")
    parser.add_argument("--exhaustive", action="store_true", help="give every sample every placement: it takes hours")
    options = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    if not options.resume:
        for size in JOBS:
            (RESULTS / f"{size}.json").unlink(missing_ok=True)
    text, overall = table({size: run_job(size, (None, None) if options.exhaustive else EFFORT[size]) for size in JOBS})
    PAGE.write_text(f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n\n{text}\n")
    print(text.partition("\n\n")[0])
    found = [label for label in overall.values() if label]
    enough = found.count("Clear error") <= len(found) / 100 and found.count("Right, by a rule") >= 400
    sys.exit(0 if enough and "Silently wrong" not in found else 1)


if __name__ == "__main__":
    main()

"""Times whole `mslc plan` processes on the jobs in docs/jobs, and verifies each one's bundle."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from msl import verify_file
from msl.backends.registry import TARGETS
from tools.peer import MSLC, errors_of, measure

JOBS = Path(__file__).resolve().parents[1] / "docs" / "jobs"
PLANNED = "dense-70b", "mixtral", "experts-256", "small-8b"
SEARCHED = "search-1024"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=list(TARGETS), help="replaces each job's own")
    target = parser.parse_args().target
    flags = ["--target", target] if target else []
    times = "Predicted ms: stock | Tuned | Saving shown"
    print(f"| Job | CPU s | MB | With -o, CPU s | Sound files | {times} |")
    print("|---|---:|---:|---:|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for job in PLANNED:
            plan, seconds, megabytes = run(job, folder, *flags)
            written, writing, _ = run(job, folder, *flags, "-o", str(folder / job))
            files = [folder / job / file["path"] for file in written["files"]]
            sound = sum(bool(verify_file(str(f), target=plan["target"]).sound_on) for f in files)
            saving = plan["saving_us"]
            shown = "none" if saving is None else f"{saving / plan['stock_us']:.0%}"
            print(
                f"| {job} | {seconds:.1f} | {megabytes:,.0f} | {writing:.1f} "
                f"| {sound} of {len(files)} "
                f"| {plan['stock_us'] / 1e3:,.1f} | {plan['tuned_us'] / 1e3:,.1f} | {shown} |",
                flush=True,
            )
        ranking, seconds, megabytes = run(SEARCHED, folder, "--search")
    passed = len(ranking["layouts"])
    tried = passed + sum(ranking["dropped"].values())
    print(
        f"\n{SEARCHED}: {passed:,} of {tried:,} layouts pass; {seconds:.1f} s, {megabytes:,.0f} MB"
    )


def run(job: str, folder: Path, *flags: str) -> tuple[Any, float, float]:
    """The command's JSON, its CPU seconds and its peak megabytes."""
    output = folder / "result.json"
    taken = measure([MSLC, "plan", str(JOBS / f"{job}.toml"), "--json", *flags], output)
    if taken.status:
        sys.exit(errors_of(output).read_text())
    return json.loads(output.read_text()), taken.cpu_seconds, taken.peak_megabytes


if __name__ == "__main__":
    main()

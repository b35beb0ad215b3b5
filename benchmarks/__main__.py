import argparse
import sys
from pathlib import Path

from benchmarks import chart, manual, results, runner
from benchmarks.steps import steps_for


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Run a device's tests and benchmarks, and write their figures into the manual.",
    )
    parser.add_argument(
        "device", nargs="?", help="cuda, rocm or cpu; without it, only write the saved figures"
    )
    parser.add_argument("steps", nargs="*", help="run only these, and keep the saved results of the others")
    parser.add_argument("--timeout", type=float, default=1200, help="seconds for each step")
    parser.add_argument("--logs", type=Path, default=results.ROOT / "build/benchmarks", help="a folder")
    arguments = parser.parse_args()

    if arguments.device:
        steps = steps_for(arguments.device)
        if unknown := set(arguments.steps) - steps.keys():
            parser.error(f"there is no step {min(unknown)!r}: expected {', '.join(steps)}")
        saved = results.read(arguments.device) if arguments.steps else {}
        chosen = {name: steps[name] for name in arguments.steps or steps}
        if failed := runner.run(arguments.device, chosen, saved, arguments.logs, arguments.timeout):
            print(f"The manual is unchanged, because these failed: {' '.join(failed)}", file=sys.stderr)
            return 1

    runs = results.complete_runs()
    manual.PAGE.write_text(manual.rewritten(runs))
    chart.draw(runs)
    for device, run in runs.items():
        if stale := [name for name, result in run.items() if result.source != results.source_digest()]:
            print(f"On {device}, the source has changed since: {' '.join(stale)}", file=sys.stderr)
    return 0


sys.exit(main())

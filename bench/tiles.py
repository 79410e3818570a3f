"""Times runs in tiles beside the same runs without a limit, and prints a Markdown table."""

import argparse
import statistics
from pathlib import Path
from typing import Any

import models
from reports import print_row, report

ROOT = Path(__file__).resolve().parent.parent
TENSTOW = ROOT / "target/release/tenstow"
MIB = 1 << 20


def compare(files: tuple[Path, Path], options: argparse.Namespace) -> list[object]:
    """The sizes, and the times at a quarter of the arena and at the least limit over that without a limit."""

    def command(name: str, limit: int | None, *more: object) -> Any:
        flags = ["--inputs", files[1], "--threads", options.threads, "--json", *more]
        return report(TENSTOW, name, files[0], *flags, *(("--memory-limit", limit) if limit else ()))

    # A size that depends on data is planned at the value that these inputs give it.
    first = command("run", None)
    assumed = [f"--assume={size['name']}={size['value']}" for size in first["data_sizes"]]

    def plan(limit: int | None) -> Any:
        return command("plan", limit, *assumed)["devices"][0]

    whole = plan(None)
    least, low, high = whole["minimum_limit_bytes"], whole["minimum_limit_bytes"], whole["peak_bytes"]
    while high - low > high // 50:
        middle = (low + high) // 2
        low, high = (middle, high) if 4 * plan(middle)["arena_bytes"] <= whole["arena_bytes"] else (low, middle)
    runs = max(1, int(1000 * options.seconds / first["first_run_ms"]))
    rounds = [
        [command("bench", limit, "--runs", runs)["median_ms"] for limit in (None, low, least)]
        for _ in range(options.rounds)
    ]
    quarter, tightest = (statistics.median(times[column] / times[0] for times in rounds) for column in (1, 2))
    has_quarter = 4 * plan(low)["arena_bytes"] <= whole["arena_bytes"]
    sizes = whole["input_bytes"] + whole["output_bytes"], whole["arena_bytes"], least
    return [*(f"{size / MIB:.0f}" for size in sizes), quarter if has_quarter else "does not fit", tightest]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=models.IN_TILES, metavar="NAME[:CASE]")
    parser.add_argument("--models", type=Path, default=ROOT / "target/bench/models", help="a folder for each model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="the limits take turns so many times")
    parser.add_argument("--seconds", type=float, default=1, help="about how long one turn runs the model")
    options = parser.parse_args()
    print_row("Model", "Input and output", "Arena", "Least limit", "Time at a quarter", "Time at the least")
    print("|---" * 6 + "|")
    for case in options.cases:
        print_row(case, *compare(models.locate(options.models, case), options))


if __name__ == "__main__":
    main()

"""Runs a model on the stand-in driver, prints a row for each launch, and ends with the verdict."""

import collections
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from audit import kernels
from audit.rules import Launch, faults, main_launches

COLUMNS = "launch kernel blocks threads registers spills arithmetic per-weight bytes-used work"


def run(command: Path, model: str, inputs: str, flags: list[str], folder: Path) -> tuple[int, list[dict[str, Any]]]:
    """Returns the launches that fell back to the CPU, and the stand-in's events. The kernels are left in `folder`."""
    log, outputs = folder / "events", folder / "outputs.npz"
    settings = {
        "LD_PRELOAD": str(command.resolve().parent / "deps/libtenstow_cuda_stand_in.so"),
        "STAND_IN_AUDIT": str(log),
        "STAND_IN_MEBIBYTES": str(80 << 10),
        "TENSTOW_CACHE_DIR": str(folder),
        "TENSTOW_POISON": "0",
    }
    done = subprocess.run(
        [command, "run", model, "--inputs", inputs, "--device", "cuda", "--output", outputs, "--json", *flags],
        env={**os.environ, **settings},
        capture_output=True,
        text=True,
    )
    print(done.stderr, end="", file=sys.stderr)
    if done.returncode != 0 or "CUDA stand-in:" in done.stderr:
        print("FAIL: the model did not run")
        sys.exit(1)
    on_cpu = sum(device["launches"] for device in json.loads(done.stdout)["devices"][1:])
    return on_cpu, [json.loads(line) for line in log.read_text().splitlines()]


def print_row(cells: list[object], remark: str = "") -> None:
    number, name, *numbers = cells
    print(f"{number:>6} {name:<16}{''.join(f'{cell:>11}' for cell in numbers)} {remark}".rstrip())


def main(command: str, model: str, inputs: str, *flags: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        on_cpu, events = run(Path(command), model, inputs, list(flags), Path(folder))
        read = functools.cache(lambda name: kernels.read(Path(folder, name)))
        counts = collections.Counter(event["event"] for event in events)
        launches = [
            Launch(number, read(event.pop("kernel")), **event)
            for number, event in enumerate(events, 1)
            if event.pop("event") == "launch"
        ]

    main_numbers, all_work = main_launches(launches), sum(launch.work for launch in launches)
    broken: collections.Counter[str] = collections.Counter()
    print_row(list(COLUMNS.split()))
    for launch in launches:
        kernel, is_main = launch.kernel, launch.number in main_numbers
        own_faults = list(faults(launch, is_main))
        broken.update(own_faults)
        sizes = [launch.number, kernel.body, launch.blocks, launch.threads, kernel.registers, kernel.spilled_bytes]
        shares = [
            "-" if launch.arithmetic is None else f"{launch.arithmetic:.0%}",
            "-" if launch.instructions_per_weight is None else f"{launch.instructions_per_weight:.2f}",
            f"{launch.use:.0%}",
            f"{launch.work / (all_work or 1):.2%}{'*' if is_main else ' '}",
        ]
        print_row([*sizes, *shares], "; ".join(own_faults))

    complaints = [f"{count} launches {fault}" for fault, count in broken.items()]
    complaints += [f"{on_cpu} launches on the CPU"] * (on_cpu > 0)
    complaints += [f"{counts['wait']} waits for the device"] * (counts["wait"] > 1)
    summary = f"{len(launches)} launches, {counts['cublas']} calls of cuBLAS, {counts['wait']} wait"
    print(f"FAIL: {'; '.join(complaints)}" if complaints else f"PASS: {summary}")
    return int(bool(complaints))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""Times Tenstow beside ONNX Runtime, OpenVINO and rten, and prints a Markdown table."""

import argparse
import os
import statistics
import sys
from pathlib import Path
from typing import Any

import models
import work
from reports import print_row, report

ROOT = Path(__file__).resolve().parent.parent
TENSTOW, NATIVE = ROOT / "target/release/tenstow", ROOT / "target/bench/release/examples/native"
PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "rten": "rten"}


def measure(runtime: str, files: tuple[Path, Path], runs: int, options: argparse.Namespace) -> Any:
    (model, inputs), threads, precision = files, options.threads, options.precision
    if runtime == "tenstow":
        flags = ["--inputs", inputs, "--runs", runs, "--threads", threads, "--precision", precision, "--json"]
        return report(NATIVE, "resident", TENSTOW, "bench", model, *flags)
    if runtime == "rten":
        return report(NATIVE, "rten", model, inputs, runs)
    return report(sys.executable, ROOT / "bench/peer.py", runtime, model, inputs, runs, threads, precision)


def compare(files: tuple[Path, Path], options: argparse.Namespace) -> tuple[float, list[float | None], str]:
    """Tenstow's latency; its ratios to each peer, to the fastest and in memory; and its share of a limit."""
    first = measure("tenstow", files, 1, options) or sys.exit(1)
    runs = max(3, min(1000, int(1000 * options.seconds / first["median_ms"])))
    rounds = [
        {runtime: measure(runtime, files, runs, options) for runtime in ("tenstow", *PEERS)}
        for _ in range(options.rounds)
    ]

    def ratio(field: str, *peers: str) -> float | None:
        least = [min((each[peer][field] for peer in peers if each[peer]), default=None) for each in rounds]
        ratios = [each["tenstow"][field] / peer for each, peer in zip(rounds, least, strict=True) if peer]
        return statistics.median(ratios) if ratios else None

    ratios = [*(ratio("median_ms", peer) for peer in PEERS), ratio("median_ms", *PEERS)]
    latency = statistics.median(each["tenstow"]["median_ms"] for each in rounds)
    limits = report(NATIVE, "limits", options.threads)
    shares = {"FMA": work.multiplications(*files) / limits["multiplications_per_ms"] / latency}
    plan = report(TENSTOW, "plan", files[0], "--inputs", files[1], "--precision", options.precision, "--json")
    weights = plan["devices"][0]["weight_bytes"]
    if weights > limits["cached_bytes"]:
        shares["bandwidth"] = weights / limits["bytes_per_ms"] / latency
    nearest = max(shares, key=shares.__getitem__)
    return latency, [*ratios, ratio("resident", "onnxruntime")], f"{shares[nearest]:.0%} of {nearest}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    everything = ["minilm", "minilm:8x128", *list(models.MAKERS)[1:]]
    parser.add_argument("cases", nargs="*", default=everything, metavar="NAME[:CASE]")
    parser.add_argument("--models", type=Path, default=ROOT / "target/bench/models", help="a folder for each model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--precision", default="f32", help="with any but f32, OpenVINO picks its own")
    parser.add_argument("--rounds", type=int, default=5, help="the runtimes take turns so many times")
    parser.add_argument("--seconds", type=float, default=1, help="about how long one turn runs the model")
    options = parser.parse_args()
    os.environ["RTEN_NUM_THREADS"] = str(options.threads)

    files, columns = {case: models.locate(options.models, case) for case in options.cases}, []
    print_row("Model", "ms", *PEERS.values(), "Fastest peer", "Memory", "Share of the limit")
    print("|---" * 8 + "|")
    for case in options.cases:
        latency, ratios, share = compare(files[case], options)
        print_row(case, f"{latency:.3g}", *ratios, share)
        columns.append(ratios)
    known = ([ratio for ratio in column if ratio] for column in zip(*columns, strict=True))
    print_row("Geometric mean", "", *(statistics.geometric_mean(column) if column else None for column in known), "")


if __name__ == "__main__":
    main()

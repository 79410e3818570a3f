"""Times every operator beside ONNX Runtime, on one thread, and prints the worst ratios first."""

import argparse
import re
import statistics
import sys
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime
import sweep_model
import tenstow
from sweep_cases import CASES, WITHOUT_CPU_PEER, WITHOUT_PEER
from sweep_model import Array

# The two runtimes draw different numbers, so only the shapes and types of these can be compared.
RANDOM = re.compile(r"Random|Bernoulli|Multinomial|Dropout.*b8=1")


@dataclass
class Timing:
    case: str
    ours: float
    theirs: float
    agrees: bool

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs


def session(runtime: Any, model: bytes) -> Any:
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    return runtime.InferenceSession(model, options)


def close(got: Array, want: Array, case: str) -> bool:
    if "ZipMap" in case:
        return list(got) == list(want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if RANDOM.search(case) or np.array_equal(got, want):
        return True
    if want.dtype.kind != "f":
        # A value half way between two steps may be rounded to either.
        rounds = bool(re.search(r"Quantize|QLinear|QGemm|Resize", case))
        return rounds and bool(np.abs(got.astype(np.int64) - want).max() <= 1)
    # ONNX Runtime's transforms of awkward lengths are off by a thousandth.
    tolerance = 1e-2 if re.search(r"f16|accuracy_level|DynamicQuantize", case) else 1e-3 if "FT" in case else 2e-4
    finite = np.abs(want[np.isfinite(want)], dtype=np.float64)
    scale = float(finite.mean()) if finite.size else 0.0
    return bool(np.allclose(got, want, tolerance, 4 * tolerance * scale, equal_nan=True))


def measure(case: str, seconds: float, dynamic: bool) -> Timing:
    """The least CPU time of each runtime. They take turns of two runs, so that the second finds its data cached."""
    model, inputs = sweep_model.build(case, dynamic)
    sessions = [session(runtime, model) for runtime in (tenstow, onnxruntime)]
    results = zip(*(each.run(None, inputs) for each in sessions), strict=True)
    agrees = all(close(got, want, case) for got, want in results)
    times: tuple[list[float], list[float]] = ([], [])
    end = time.process_time() + seconds
    while not times[0] or (time.process_time() < end and len(times[0]) < 1000 * seconds):
        for each, taken in zip(sessions, times, strict=True):
            for _ in range(2):
                start = time.process_time()
                each.run(None, inputs)
                taken.append(time.process_time() - start)
    return Timing(case, min(times[0]), min(times[1]), agrees)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="regular expressions, of which a case must contain one")
    parser.add_argument("--seconds", type=float, default=0.03, help="the time spent on each case")
    parser.add_argument("--dynamic", action="store_true", help="leave the sizes of the inputs out of the models")
    options = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)

    timings, failures = [], []
    for case in CASES:
        if not options.patterns or any(re.search(pattern, case) for pattern in options.patterns):
            try:
                timings.append(measure(case, options.seconds, options.dynamic))
            except Exception as error:  # The runtimes' errors have no nearer base in common.
                failures.append(f"{case}\n    {type(error).__module__}: {str(error).strip()[:300]}")

    print(f"{'Ratio':>7} {'Tenstow':>8} {'ORT, ms':>8}  Case")
    for each in sorted(timings, key=lambda timing: -timing.ratio):
        note = "" if each.agrees else "  DIFFERS"
        print(f"{each.ratio:7.2f} {1000 * each.ours:8.3f} {1000 * each.theirs:8.3f}  {each.case}{note}")
    for failure in failures:
        print("FAILS", failure)
    ratios, different = [each.ratio for each in timings], sum(not each.agrees for each in timings)
    print(
        f"\n{len(ratios)} cases: {sum(ratio > 2 for ratio in ratios)} over twice ONNX Runtime's time, and "
        f"{sum(ratio > 1 for ratio in ratios)} over its time. The geometric mean is "
        f"{statistics.geometric_mean(ratios or [1]):.2f}. {different} differ, and {len(failures)} fail."
    )
    if not options.patterns:
        print(
            "No case, because ONNX Runtime lacks the operator on the CPU:", ", ".join(WITHOUT_PEER + WITHOUT_CPU_PEER)
        )
    sys.exit(1 if different or failures else 0)


if __name__ == "__main__":
    main()

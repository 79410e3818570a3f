"""Runs random graphs. The exit status is 1 after a wrong answer, a crash, a hang, a broken limit or a wrong plan."""

import argparse
import collections
import os
import pickle
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import tenstow

from random_graphs import recipes  # noqa: F401
from random_graphs.case import Case
from random_graphs.graph import RECIPES
from random_graphs.oracle import STAGE

FAILURES = {"wrong", "unrepeatable", "panic", "crash", "hang", "plan", "limit", "generator"}


def work(seeds, options, pipe):
    """Checks each seed, and sends what it found down `pipe`."""

    def has(isa):
        os.environ["TENSTOW_ISA"] = isa
        try:
            return bool(tenstow.Device("cpu"))
        except tenstow.Error:
            return False

    isas = list(filter(has, ("avx512", "avx512vnni", "avx512f", "avxvnni", "avx2", "neondot", "neon", "portable")))
    for seed in seeds:
        signal.alarm(options.timeout)
        try:
            case = Case(seed, options, Path(options.folder))
            case.check(isas)
            report = case.findings, case.counts
        except Exception:
            report = [("generator", seed, traceback.format_exc(-2))], {}
        pickle.dump(report, pipe)
        pipe.flush()


def main():
    parser = argparse.ArgumentParser(prog="random_graphs", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first graph")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--only", type=lambda text: text.split(","), help=f"some of {', '.join(sorted(RECIPES))}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--binary", default=os.environ.get("TENSTOW_BIN") or shutil.which("tenstow"))
    parser.add_argument("--keep", help="a folder for the model and the inputs of each finding")
    parser.add_argument("--timeout", type=int, default=120, help="seconds for one graph")
    parser.add_argument("--strict", action="store_true", help="fail on refusals too")
    options = parser.parse_args()
    if not options.binary:
        parser.error("there is no tenstow command; give --binary or set TENSTOW_BIN")
    if options.keep:
        os.makedirs(options.keep, exist_ok=True)
    seed, end, counts, kinds = options.seed, options.seed + options.count, collections.Counter(), collections.Counter()

    def show(kind, seed, text):
        kinds[kind] += 1
        print(f"{kind}: seed {seed}: " + " ".join(text.split())[:400], flush=True)

    with tempfile.TemporaryDirectory() as options.folder:
        while seed < end:  # A child does the work, so that a crash can be laid at the right door
            reader, writer = os.pipe()
            if not (child := os.fork()):
                os.close(reader)
                work(range(seed, min(end, seed + 200)), options, os.fdopen(writer, "wb"))
                os._exit(0)
            os.close(writer)
            with os.fdopen(reader, "rb") as pipe:
                while pipe.peek(1):
                    findings, more = pickle.load(pipe)
                    counts.update(more)
                    seed += 1
                    for finding in findings:
                        show(*finding)
            if status := os.waitpid(child, 0)[1]:
                doing = STAGE[:].decode().strip()
                kind = "oracle crash" if doing.startswith("oracle") else "hang" if status == signal.SIGALRM else "crash"
                show(kind, seed, f"status {status} in {doing}")
                seed += 1
    operators = sum(key.startswith("op ") for key in counts)
    print(
        {key: count for key, count in counts.items() if not key.startswith("op ")},
        f"{operators} operators;",
        dict(kinds),
    )
    failing = FAILURES | ({"refused"} if options.strict else set())
    return int(bool(failing & set(kinds)))


if __name__ == "__main__":
    os.environ["TENSTOW_POISON"] = "1"
    # These tensors are far too small for tiles otherwise.
    os.environ.setdefault("TENSTOW_SMALLEST_TILE", "64")
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    onnxruntime.set_default_logger_severity(4)
    sys.exit(main())

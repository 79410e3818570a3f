"""Times a 4-bit language model in Tenstow, llama.cpp and ONNX Runtime GenAI, and prints a Markdown table."""

import argparse
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import language_model
import numpy as np
from decoder_peer import LENGTHS, PROMPT
from reports import print_row, report

BENCH = Path(__file__).resolve().parent
PEERS = {"llama_cpp": "llama.cpp", "onnxruntime_genai": "ONNX Runtime GenAI"}
ROWS = {
    "prompt": f"A prompt of {PROMPT} tokens, ms",
    **{f"token after {length}": f"A token after {length:,}, ms" for length in LENGTHS},
    "resident": "Peak memory, MiB",
}
# The runtimes round differently, but the logits of another model, or of a wrong run, would fall far below this.
MIN_CORRELATION = 0.95


def run_round(folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    """The figures of Tenstow, and of each peer that works."""
    script, limit = BENCH / "decoder_peer.py", [options.memory_limit] if options.memory_limit else []
    ours = report(sys.executable, script, "tenstow", folder, options.threads, *limit) or sys.exit(1)
    figures = {"tenstow": ours}
    for peer, title in PEERS.items():
        if theirs := report(sys.executable, script, peer, folder, options.threads):
            correlation = np.corrcoef(ours["logits"], theirs["logits"])[0, 1]
            if not correlation >= MIN_CORRELATION:
                sys.exit(f"the logits of Tenstow and {title} differ: their correlation is {correlation:.3f}")
            figures[peer] = theirs
    return figures


def median(values: Iterable[float]) -> float | None:
    known = list(values)
    return statistics.median(known) if known else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a folder with model.onnx, genai_config.json and model.gguf, or a Llama model on Hugging Face",
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="the runtimes take turns so many times")
    parser.add_argument("--memory-limit", metavar="SIZE", help="for Tenstow alone")
    options = parser.parse_args()

    folder = language_model.locate(BENCH.parent / "target/bench/models", options.model)
    rounds = [run_round(folder, options) for _ in range(options.rounds)]
    compared, ratios = [each for each in rounds if len(each) > 1], []
    print_row("Measure", "Tenstow", *PEERS.values(), "Over the better peer")
    print("|---" * 5 + "|")
    for key, title in ROWS.items():
        figures = [median(each[name][key] for each in rounds if name in each) for name in ("tenstow", *PEERS)]
        ratio = median(
            each["tenstow"][key] / min(each[peer][key] for peer in PEERS if peer in each) for each in compared
        )
        print_row(title, *(round(figure) if figure and figure >= 100 else figure for figure in figures), ratio)
        ratios += [ratio] if ratio else []
    print_row("Geometric mean", "", "", "", statistics.geometric_mean(ratios) if ratios else None)


if __name__ == "__main__":
    main()

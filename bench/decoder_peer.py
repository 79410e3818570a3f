"""Times one runtime on a language model, in a process of its own: decoder_peer.py MODULE FOLDER THREADS [LIMIT]."""

import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from peer import resident_bytes

PROMPT = 512
LENGTHS = (128, 2048)
STEPS = 32
CONTEXT = LENGTHS[-1] + 2 * STEPS


class Runtime(NamedTuple):
    feed: Callable[[list[int]], Any]
    """Appends tokens, and returns the logits after the last."""
    clear: Callable[[], object]


def with_tenstow(tenstow: Any, folder: Path, threads: int, limit: str | None = None) -> Runtime:
    decoder = tenstow.Decoder(folder / "model.onnx", context=CONTEXT, threads=threads, memory_limit=limit)
    return Runtime(decoder.feed, lambda: decoder.truncate(0))


def with_llama_cpp(llama_cpp: Any, folder: Path, threads: int) -> Runtime:
    # It repacks the weights, so a mapped file would count against it a second time.
    settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True, "use_mmap": False}
    model = llama_cpp.Llama(str(folder / "model.gguf"), n_ctx=CONTEXT, verbose=False, **settings)
    shape = (model.n_vocab(),)

    def feed(tokens: list[int]) -> Any:
        model.eval(tokens)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), shape)

    return Runtime(feed, model.reset)


def with_genai(genai: Any, folder: Path, threads: int) -> Runtime:
    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)
    search = genai.GeneratorParams(model)
    search.set_search_options(max_length=CONTEXT)
    # The model must outlive its generator.
    alive = {"model": model, "generator": genai.Generator(model, search)}

    def feed(tokens: list[int]) -> Any:
        alive["generator"].append_tokens(tokens)
        return alive["generator"].get_logits().ravel()

    return Runtime(feed, lambda: alive["generator"].rewind_to(0))


OPENERS: dict[str, Callable[..., Runtime]] = {
    "tenstow": with_tenstow,
    "llama_cpp": with_llama_cpp,
    "onnxruntime_genai": with_genai,
}


def measure(runtime: Runtime, random: np.random.Generator) -> dict[str, Any]:
    """Median times in milliseconds, and some logits by which to tell that the runtimes compute the same."""

    def feed(count: int) -> float:
        # Every vocabulary has these tokens, and which they are does not change the work.
        tokens = random.integers(256, size=count).tolist()
        start = time.perf_counter()
        runtime.feed(tokens)
        return 1000 * (time.perf_counter() - start)

    figures: dict[str, Any] = {"logits": runtime.feed(list(range(32, 64)))[:1024].tolist()}
    for length in LENGTHS:
        runtime.clear()
        for held in range(0, length, PROMPT):
            feed(min(PROMPT, length - held))
        figures[f"token after {length}"] = statistics.median(feed(1) for _ in range(STEPS))
    prompts = []
    for _ in range(3):
        runtime.clear()
        prompts.append(feed(PROMPT))
    return figures | {"prompt": statistics.median(prompts)}


if __name__ == "__main__":
    name, folder, threads, *limit = sys.argv[1:]
    library, random = importlib.import_module(name), np.random.default_rng(0)
    before = resident_bytes("VmRSS")
    figures = measure(OPENERS[name](library, Path(folder), int(threads), *limit), random)
    print(json.dumps(figures | {"resident": (resident_bytes("VmHWM") - before) / 2**20}))

"""`tenstow.Decoder`, on the tiny builds of ONNX Runtime GenAI."""

import itertools
import multiprocessing
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tenstow
from conftest import ROOT, open_oracle

LLAMA = ROOT / "tests/models/decoders/llama-int4"
IDS = np.random.default_rng(0).integers(0, 256, 256).tolist()


@pytest.fixture
def decoder():
    return tenstow.Decoder(LLAMA, context=64, threads=2)


@pytest.mark.parametrize("cache", ["f32", "f16", "int8"])
def test_the_logits_are_those_of_onnx_runtime(cache):
    oracle = open_oracle(LLAMA / "model.onnx", optimised=True)
    past = {arg.name: np.zeros((1, 2, 0, 16), np.float32) for arg in oracle.get_inputs() if "past" in arg.name}
    inputs = {"input_ids": np.array([IDS[:44]]), "attention_mask": np.ones((1, 44), np.int64), **past}
    [expected] = oracle.run(["logits"], inputs)[0]
    decoder = tenstow.Decoder(str(LLAMA / "model.onnx"), context=44, memory_limit="4MiB", cache=cache)
    assert (decoder.context, decoder.vocab_size, decoder.cache, len(decoder)) == (44, 256, cache, 0)
    got = [decoder.feed(IDS[start:end]) for start, end in itertools.pairwise([0, 40, 41, 44])]
    # Each runtime rounds activations to 8 bits in its own way.
    np.testing.assert_allclose(got, expected[[39, 40, 43]], 0, 0.08 * np.abs(expected).max(), strict=True)
    assert decoder.len() == len(decoder) == 44 and 0 < decoder.device.memory().peak_bytes <= 4 << 20


def test_tokens_come_in_any_container_and_the_logits_are_the_callers_own(decoder):
    ids = IDS[:5]
    first = decoder.feed(ids)
    expected = first.copy()
    first[:] = 0
    arrays = [np.array(ids, dtype) for dtype in ("u1", ">i4", "i8")]
    kept = []
    for tokens in [tuple(ids), iter(ids), *arrays, np.array([ids]), np.repeat(ids, 2)[::2], list(arrays[0])]:
        decoder.truncate(0)
        kept.append(decoder.feed(tokens))
    decoder.feed([1])
    del decoder
    np.testing.assert_array_equal(kept, [expected] * 8, strict=True)


def test_truncating_forgets_the_later_tokens(decoder):
    decoder.feed(IDS[:20])
    expected = decoder.feed([7])
    decoder.feed(IDS[:30])
    decoder.truncate(1000)
    assert len(decoder) == 51
    decoder.truncate(20)
    np.testing.assert_array_equal(decoder.feed([7]), expected)


def test_a_refusal_is_short_and_changes_nothing(decoder):
    decoder.feed(IDS[:3])
    expected = decoder.feed([9])
    decoder.truncate(3)
    bad_tokens = [[1, -1], [256], [1 << 80], [1.0], np.ones(2), [True], [None], np.ones((2, 2), int)]
    for tokens, message in [
        *((tokens, "from 0 to 255") for tokens in bad_tokens),
        *((tokens, "list or an array") for tokens in (5, np.int64(5), "text", b"text", None)),
        ([], "token"),
        (IDS[:62], "context"),
        (itertools.repeat(1), "context"),
    ]:
        with pytest.raises(tenstow.InvalidInput, match=message) as refusal:
            decoder.feed(tokens)
        assert len(str(refusal.value)) < 200 and len(decoder) == 3
    with pytest.raises(tenstow.InvalidInput, match="whole number"):
        decoder.truncate(-1)
    np.testing.assert_array_equal(decoder.feed([9]), expected)


@pytest.mark.parametrize(
    ("path", "options", "kind", "message"),
    [
        (LLAMA, {"cache": "f8"}, tenstow.InvalidInput, "f16"),
        (LLAMA, {"cache": np.float16}, tenstow.InvalidInput, "f16"),
        (LLAMA, {"context": -1}, tenstow.InvalidInput, "context"),
        (LLAMA, {"context": 0}, tenstow.InvalidInput, "context"),
        (LLAMA, {"memory_limit": "1KiB"}, tenstow.OutOfMemory, "limit"),
        (LLAMA, {"device": tenstow.Device(), "threads": 1}, tenstow.InvalidInput, "threads"),
        (LLAMA / "absent.onnx", {}, tenstow.NoSuchFile, "absent.onnx"),
        (ROOT / "docs", {}, tenstow.FileError, "no .onnx or .stow file"),
        (ROOT / "examples/digits", {}, tenstow.Error, "decoder"),
        (b"bytes", {}, TypeError, "path"),
    ],
)
def test_what_cannot_open_says_why(path, options, kind, message):
    with pytest.raises(kind, match=message) as refusal:
        tenstow.Decoder(path, **options)
    assert len(str(refusal.value).replace(str(ROOT), "")) < 300


def test_a_folder_must_leave_no_doubt(tmp_path):
    (tmp_path / "onnx").mkdir()
    shutil.copy(LLAMA / "model.onnx", tmp_path / "onnx/model_q4.onnx")
    (tmp_path / "onnx/._model_q4.onnx").touch()
    assert tenstow.Decoder(tmp_path, context=1 << 20).context == 256
    (tmp_path / "onnx/model.onnx").touch()
    with pytest.raises(tenstow.InvalidInput, match=r"several models.*\n.*model.onnx\n.*model_q4.onnx$"):
        tenstow.Decoder(tmp_path)


def test_threads_take_turns():
    decoder = tenstow.Decoder(LLAMA, context=256)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda count: decoder.feed([5] * count), [1, 20] * 10))
    assert len(decoder) == 210
    got = decoder.feed([6])
    decoder.truncate(0)
    expected = decoder.feed([5] * 210 + [6])
    np.testing.assert_allclose(got, expected, 0, 0.08 * np.abs(expected).max())


def test_a_child_can_feed_a_decoder_that_another_thread_was_using(decoder):
    expected, done = decoder.feed(IDS[:20]), threading.Event()

    def feed():
        decoder.truncate(0)
        np.testing.assert_array_equal(decoder.feed(IDS[:20]), expected)

    def keep_feeding():
        while not done.is_set():
            feed()

    with ThreadPoolExecutor() as threads:
        busy = threads.submit(keep_feeding)
        children = [multiprocessing.get_context("fork").Process(target=feed) for _ in range(3)]
        for child in children:
            child.start()
            child.join(60)
            child.kill()
        done.set()
        busy.result()
    assert [child.exitcode for child in children] == [0] * 3


def test_ctrl_c_stops_a_long_prompt(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 20]>
        slow (int64[1, n] input_ids, float[1, p, 8] past) => (logits, present) {
            x = Gather(table, input_ids)
            present = Concat<axis = 1>(past, x)
            keys = Transpose<perm = [0, 2, 1]>(present)
            scores = MatMul(x, keys)
            weights = Softmax(scores)
            mixed = MatMul(weights, present)
            logits = Add(mixed, x)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(8, dtype=np.float32), "table"))
    onnx.save(model, tmp_path / "model.onnx")
    decoder = tenstow.Decoder(tmp_path, context=500_000, threads=1, memory_limit="48MiB")
    expected = decoder.feed([1, 2])
    decoder.truncate(1)
    prompt, start = [3] * 499_999, time.monotonic()
    # The timer needs the GIL. The whole prompt would take minutes.
    threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        decoder.feed(prompt)
    assert time.monotonic() - start < 20 and len(decoder) == 1
    np.testing.assert_allclose(decoder.feed([2]), expected, 0, 1e-3)

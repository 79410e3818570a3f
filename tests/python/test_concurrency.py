"""Threads, forks and stopping a run."""

import contextlib
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tenstow
from graphs import build, noise

WEIGHTS = noise(256, 256)
LOOP = """y = Loop(n, , x) <body = step (int64 i, bool go, float[?] a) => (bool on, float[?] b) {
    on = Identity(go) b = Neg(a) }>"""


def product(folder, **options):
    model = build(folder, "p = MatMul(x, w) y = Relu(p)", {"x": noise(1, 256)}, {"w": WEIGHTS})
    return tenstow.InferenceSession(model, tenstow.SessionOptions(intra_op_num_threads=2), **options)


def check(session, rows):
    x = noise(rows, 256)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], np.maximum(x @ WEIGHTS, 0), 0, 1e-3)


def forked(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode


@pytest.mark.parametrize("options", [{}, {"memory_limit": "1MiB"}, {"device": "opencl"}], ids=str)
def test_threads_share_a_session(tmp_path, options):
    session = product(tmp_path, **options)
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda rows: check(session, rows), range(1, 240, 3)))


def test_the_outputs_of_one_thread_never_crowd_out_the_run_of_another(tmp_path):
    inputs = {"x": noise(512, 1024)}
    session = tenstow.InferenceSession(build(tmp_path, "y = Neg(x)", inputs), memory_limit="3MiB")
    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(lambda _: session.run(None, inputs)[0][-1, -1] == -inputs["x"][-1, -1], range(100)))


def test_another_thread_runs_python_and_stops_a_run_that_would_not_end(tmp_path):
    inputs = {"n": np.array(1 << 60), "x": noise(4)}
    session, options = tenstow.InferenceSession(build(tmp_path, LOOP, inputs)), tenstow.RunOptions()
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    for _ in range(2):
        with pytest.raises(tenstow.Cancelled):
            session.run(None, inputs, options)
    options.terminate = False
    np.testing.assert_array_equal(session.run(None, {**inputs, "n": 3}, options)[0], -inputs["x"])


@contextlib.contextmanager
def endless_run(session, length=4):
    """Starts a run that never ends, and gives a function that stops it."""
    options = tenstow.RunOptions()
    with ThreadPoolExecutor() as threads:
        run = threads.submit(session.run, None, {"n": 1 << 60, "x": noise(length)}, options)

        def stop():
            options.terminate = True
            assert isinstance(run.exception(), tenstow.Cancelled)

        time.sleep(0.2)
        try:
            yield stop
        finally:
            stop()


def test_a_reservation_serves_later_runs_whichever_earlier_run_ends_last(tmp_path):
    large = {"n": np.array(2), "x": noise(1 << 19)}
    body = "s = Softmax(x) r = Softmax(s) t = Mul(s, r) k = ReduceMax(t) " + LOOP.replace(", x)", ", k)")
    session = tenstow.InferenceSession(build(tmp_path, body, large), memory_limit="6MiB")
    session.reserve(large)
    [expected] = session.run(None, large)
    with endless_run(session) as stop_first, endless_run(session):
        stop_first()
    assert session.run(None, large) == [expected]


def test_threads_share_a_reservation_that_leaves_no_room_for_a_second_arena(tmp_path):
    large = {"x": noise(8192, 64)}
    model = build(tmp_path, "p = MatMul(x, w) y = ReduceMax(p)", large, {"w": noise(64, 1024)})
    session = tenstow.InferenceSession(model, memory_limit="48MiB")
    assert session.plan(large).peak_bytes > 32 << 20
    session.reserve(large)
    expected = session.run(None, large)
    with ThreadPoolExecutor(3) as threads:
        assert all(got == expected for got in threads.map(lambda _: session.run(None, large), range(9)))


def test_a_run_that_can_never_fit_is_refused_without_waiting_for_others(tmp_path):
    session = tenstow.InferenceSession(build(tmp_path, LOOP, {"n": np.array(1), "x": noise(4)}), memory_limit="2MiB")
    other = tenstow.InferenceSession(build(tmp_path, "y = Neg(x)", {"x": noise(4)}), device=session.device)
    with ThreadPoolExecutor() as threads, endless_run(session):
        assert isinstance(threads.submit(other.run, None, {"x": noise(1 << 20)}).exception(60), tenstow.OutOfMemory)


def test_a_run_that_can_never_fit_does_not_wait_for_the_reserved_session(tmp_path):
    small = {"n": np.array(1), "x": noise(4)}
    # The softmax comes before the trip count is read, so the plan shows that a long input cannot fit.
    body = "s = Softmax(x) f = Cast<to=1>(n) a = Add(s, f) k = ReduceMax<keepdims=0>(a) m = Cast<to=7>(k) "
    body += LOOP.replace("(n, ", "(m, ")
    session = tenstow.InferenceSession(build(tmp_path, body, small), memory_limit="2MiB")
    session.reserve(small)
    with ThreadPoolExecutor() as threads, endless_run(session):
        refused = threads.submit(session.run, None, {"n": np.array(1), "x": noise(1 << 20)})
        assert isinstance(refused.exception(60), tenstow.OutOfMemory)


@pytest.mark.parametrize("is_behind_another", [False, True])
def test_terminate_stops_a_run_that_waits_for_memory(tmp_path, is_behind_another):
    looping = {"n": np.array(1), "x": noise(1 << 19)}
    session = tenstow.InferenceSession(build(tmp_path, LOOP, looping), memory_limit="7MiB")
    inputs, options = {"x": noise(3 << 19)}, tenstow.RunOptions()
    other = tenstow.InferenceSession(build(tmp_path, "y = Neg(x)", inputs), device=session.device)
    with ThreadPoolExecutor() as threads, endless_run(session, 1 << 19):
        while session.device.memory().peak_bytes < looping["x"].nbytes:
            time.sleep(0.01)
        if is_behind_another:
            # That one has the first session, so the next run opens a spare.
            with pytest.raises(TimeoutError):
                threads.submit(other.run, None, inputs).result(0.5)
        waiting = threads.submit(other.run, None, inputs, options)
        with pytest.raises(TimeoutError):
            waiting.result(0.5)
        options.terminate = True
        assert isinstance(waiting.exception(60), tenstow.Cancelled)
    np.testing.assert_array_equal(other.run(None, inputs)[0], -inputs["x"])


def test_a_child_that_is_forked_amid_runs_can_run(tmp_path):
    session, done = product(tmp_path), threading.Event()

    def keep_busy():
        while not done.is_set():
            session.run(None, {"x": noise(200, 256)})

    with ThreadPoolExecutor() as threads:
        busy = threads.submit(keep_busy)
        statuses = [forked(lambda: check(session, 200)) for _ in range(8)]
        done.set()
        busy.result()
    assert statuses == [0] * 8


def test_a_forked_child_is_told_that_it_cannot_use_the_gpu(tmp_path):
    session = product(tmp_path, device="opencl")
    check(session, 3)

    def child():
        for use in (lambda: check(session, 3), lambda: tenstow.Device("opencl")):
            with pytest.raises(tenstow.DeviceError, match="fork"):
                use()
        check(product(tmp_path), 3)

    assert forked(child) == 0
    check(session, 5)

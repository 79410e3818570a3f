"""Runs one random graph: on each instruction set with 1 to 16 threads, from a .stow file, and under memory limits."""

import collections
import itertools
import json
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import onnx
import tenstow
from onnx.reference import ReferenceEvaluator

from random_graphs.graph import Graph
from random_graphs.oracle import differences, ort_session, stage

# Limits that the manual states.
KNOWN_REFUSALS = ("disagree", "has a computed 0")
# Each runtime multiplies by some zeros that the other skips, so infinities and NaN spread differently in these.
SPREADING = {"ConvTranspose", "Conv", "Resize", "Softmax", "Attention", "DynamicQuantizeLinear", "GridSample", "Gelu"}
SPREADING |= {"MaxPool", "GlobalMaxPool"}


class Case:
    """Collects findings, each a kind, the seed and a description."""

    def __init__(self, seed, options, folder):
        self.seed, self.options, self.folder, self.findings = seed, options, folder, []
        self.graph, self.counts = Graph(seed, options.only), collections.Counter()

    def note(self, kind, text, model=None, feed=None):
        self.findings.append((kind, self.seed, text))
        if self.options.keep and model:
            stem = Path(self.options.keep) / f"{kind.replace(' ', '_')}-{self.seed}"
            onnx.save(model, f"{stem}.onnx")
            np.savez(f"{stem}.npz", **feed)

    def session(self, path, isa, threads, limit=None):
        os.environ["TENSTOW_ISA"] = isa
        stage(f"tenstow {Path(path).suffix} {isa} threads={threads} limit={limit}")
        return tenstow.InferenceSession(
            path, device=tenstow.Device(self.options.device, threads=threads, memory_limit=limit)
        )

    def refused(self, error, where, model, feed):
        """Notes an error, unless ONNX Runtime has one too."""
        if "a bug in Tenstow" in str(error):
            return self.note("panic", f"{where}: {error}", model, feed)
        if any(text in str(error) for text in KNOWN_REFUSALS):
            return self.counts.update(["known refusals"])
        stage("oracle whole graph")
        try:
            ort_session(model).run(None, feed)
        except Exception as other:
            if "NOT_IMPLEMENTED" not in str(other):
                return None
        return self.note(
            "refused", f"{where}: {str(error).rpartition(']: ')[2].replace(str(self.folder), '')}", model, feed
        )

    def first_wrong(self, k, isa, threads):
        """The first tensor that is wrong when it is the only output, and what Tenstow gives for it."""
        for value in self.graph.made:
            model, feeds = self.graph.model([value])
            onnx.save(model, self.folder / "small.onnx")
            try:
                [got] = self.session(self.folder / "small.onnx", isa, threads).run(None, feeds[k])
            except tenstow.Error:
                continue
            if differences(got, value, k).any():
                return value, got
        return None

    def verdict(self, value, got, outputs, k):
        """A difference is `wrong` only where ONNX Runtime on the whole graph and the reference evaluator confirm it."""
        (model, feeds), wrong, want, kind = (
            self.graph.model(outputs),
            differences(got, value, k),
            value.arrays[k],
            "wrong",
        )
        stage("oracle whole graph")
        for oracle in (ort_session, ReferenceEvaluator):
            try:
                other = np.asarray(oracle(model).run(None, feeds[k])[outputs.index(value)])
            except Exception:
                if oracle is ReferenceEvaluator and not (want.size and np.isfinite(want).all()):
                    kind = "undecided"
                continue
            if not differences(got, value, k, other).any():
                return "oracles differ"
            if not (wrong & ~differences(other, value, k)).any():
                kind = "undecided"
        given = [*feeds[k].values(), *(weight.arrays[0] for weight in self.graph.weights)]
        has_specials = self.graph.specials and not all(np.isfinite(array).all() for array in given)
        may_spread = has_specials and SPREADING & {node.op_type for node in model.graph.node}
        if kind == "wrong" and may_spread and got.shape == want.shape:
            return "wrong" if want.dtype.kind == "f" and np.isfinite(got + want)[wrong].any() else "NaN spreads"
        return kind

    def blame(self, outputs, results, k, where, isa, threads):
        """Whether any of `results` differs. If so, it notes the first tensor that does."""
        pairs = [(value, got) for value, got in zip(outputs, results, strict=True) if differences(got, value, k).any()]
        if not pairs:
            return False
        alone = self.first_wrong(k, isa, threads)
        (value, got), outputs = alone or pairs[0], [alone[0]] if alone else outputs
        (model, feeds), wrong, want = self.graph.model(outputs), differences(got, value, k), value.arrays[k]
        text = f"{got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
        if (got.shape, got.dtype) == (want.shape, want.dtype):
            at = tuple(map(int, np.argwhere(wrong)[0])) if wrong.ndim else ()
            text = f"{wrong.sum()} of {want.dtype}{list(want.shape)}, such as {got[at]} for {want[at]} at {at}"
        operators = " ".join(node.op_type for node in model.graph.node[-6:])
        self.note(
            self.verdict(value, got, outputs, k), f"{where}: {value.name} after {operators}: {text}", model, feeds[k]
        )
        return True

    def check(self, isas):
        """Runs every set of inputs in one session for each target. The same target must give the same bits again."""
        graph, draw = self.graph, random.Random(self.seed)
        if not graph.made:
            return
        outputs = graph.choose_outputs()
        model, feeds = graph.model(outputs)
        path, compiled = self.folder / "model.onnx", self.folder / "model.stow"
        onnx.save(model, path)
        self.counts.update(["graphs", *(f"op {node.op_type}" for node in model.graph.node)])
        self.counts["nodes"] += len(model.graph.node)
        order, results = draw.sample(list(feeds), len(feeds)) + [0], {}
        threads = draw.sample([1, 2, 3, 7, 16], 5)
        targets = [(path, isa, count) for isa, count in zip(isas * 5, threads, strict=False)][
            : 5 if self.options.device == "cpu" else 1
        ]
        targets += [(compiled, *targets[0][1:]), (compiled, draw.choice(isas), 2)][: len(targets)]
        for file, isa, count in targets:
            where = f"{file.name} {isa} threads={count}"
            try:
                if file == compiled and (isa, count) == targets[0][1:]:
                    os.environ["TENSTOW_ISA"] = isa
                    tenstow.compile(path, compiled, device=self.options.device, variants=map(feeds.get, order))
                session = self.session(file, isa, count)
            except tenstow.Error as error:
                if results:
                    return self.note("wrong", f"{where}: {error}", model, feeds[0])
                return self.refused(error, "load", model, feeds[0])
            for k in list(order):
                try:
                    got = session.run(None, feeds[k])
                except tenstow.Error as error:
                    self.refused(error, f"{where} set {k}", model, feeds[k])
                    order = [other for other in order if other != k]
                    if k == 0:
                        return
                    continue
                self.counts["runs"] += 1
                first = results.setdefault((isa, count, k), got)
                if not all(np.array_equal(a, b, a.dtype.kind == "f") for a, b in zip(first, got, strict=True)):
                    return self.note("unrepeatable", f"{where} set {k}", model, feeds[k])
                if first is got and self.blame(outputs, got, k, f"{where} set {k}", isa, count):
                    return
        self.check_one_output(session, outputs, draw.choice(outputs), feeds, order[0], isa, count)
        if self.options.device == "cpu":
            self.check_variants(model, outputs, feeds, order[:2], draw, isa, count)
            self.check_smaller_inputs(model, [feeds[k] for k in set(order)], path, *draw.choice(targets)[1:])
            k, (file, isa, count) = draw.choice(order), draw.choice(targets)
            self.check_memory(model, outputs, feeds[k], k, file, isa, count)

    def check_one_output(self, session, outputs, wanted, feeds, k, isa, threads):
        """Checks that an output is the same when the others are not computed."""
        if len(outputs) > 1:
            self.counts["partial runs"] += 1
            self.blame([wanted], session.run([wanted.name], feeds[k]), k, f"only {wanted.name} set {k}", isa, threads)

    def check_variants(self, model, outputs, feeds, sets, draw, isa, threads):
        """Checks that the results are the same when inputs declare no rank, and when initializers are given again."""
        model = onnx.ModelProto.FromString(model.SerializeToString())
        for info in model.graph.input:
            if draw.random() < 0.3:
                info.type.tensor_type.ClearField("shape")
        # The others hold sizes, or must be constants.
        weights = [tensor for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT]
        weights = draw.sample(weights, min(2, len(weights)))
        model.graph.input.extend(onnx.helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights)
        given = {weight.name: onnx.numpy_helper.to_array(weight) for weight in weights}
        onnx.save(model, path := self.folder / "variants.onnx")
        try:
            session = self.session(path, isa, threads)
            for k, overrides in zip(sets, ({}, given), strict=False):
                feed = feeds[k] | overrides
                self.counts["variants"] += 1
                self.blame(outputs, session.run(None, feed), k, f"variant for {list(overrides)} set {k}", isa, threads)
        except tenstow.Error as error:
            self.refused(error, "variant", model, feeds[sets[-1]] | given)

    def check_smaller_inputs(self, model, feeds, path, isa, threads):
        """Checks that the plan of each set of inputs admits every set that is nowhere larger."""
        session = self.session(path, isa, threads)
        plans = [(feed, session.plan(feed)) for feed in feeds]
        for (small, least), (large, most) in itertools.permutations(plans, 2):
            is_smaller = all(np.less_equal(small[name].shape, large[name].shape).all() for name in large)
            # The values of inputs may decide sizes too.
            if is_smaller and most.exact and not most.data_sizes:
                self.counts["smaller inputs"] += 1
                if least.minimum_limit_bytes > most.peak_bytes:
                    shapes = [[array.shape for array in feed.values()] for feed in (small, large)]
                    text = f"{shapes[0]} need {least.minimum_limit_bytes}, but {shapes[1]} only {most.peak_bytes}"
                    return self.note("plan", f"{isa} threads={threads}: {text}", model, small)

    def check_memory(self, model, outputs, feed, k, file, isa, threads):
        """Checks that the plan equals the peak or bounds it, and that the least limit works and is tight."""
        os.environ["TENSTOW_ISA"] = isa
        where, archive, out = (
            f"{file.name} {isa} threads={threads} set {k}",
            self.folder / "in.npz",
            self.folder / "out.npz",
        )
        np.savez(archive, **feed)
        stage(f"tenstow command {where}")

        def command(name, limit, *more):
            arguments = [self.options.binary, name, file, "--json", "--threads", threads, *more]
            arguments += ["--inputs", archive] * bool(feed) + ["--memory-limit", limit] * (limit is not None)
            done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True)
            if done.returncode not in (0, 1):
                self.note("panic", f"{where}: {name} ended with {done.returncode}: {done.stderr}", model, feed)
            return json.loads(done.stdout) if done.returncode == 0 else done.stderr

        plan = command("plan", None)
        if isinstance(plan, str):
            return self.note("plan", f"{where}: the run works, but the plan says {plan}", model, feed)
        least, most = (plan["devices"][0][key] for key in ("minimum_limit_bytes", "peak_bytes"))
        limits = [None, least, (least + most) // 2, (7 * least + most) // 8] if plan["exact"] else [None]
        while limits:
            limit = limits.pop(0)
            planned, ran = plan if limit is None else command("plan", limit), command("run", limit, "-o", out)
            if not plan["exact"] and limit and isinstance(ran, str) and "limit" in ran:
                continue
            if isinstance(planned, str) or isinstance(ran, str):
                return self.note(
                    "limit",
                    f"{where} limit={limit} (least {least}): {ran if isinstance(ran, str) else planned}",
                    model,
                    feed,
                )
            wanted, peak = planned["devices"][0]["peak_bytes"], ran["devices"][0]["peak_bytes"]
            self.counts["exact plans" if plan["exact"] else "inexact plans"] += 1
            if (wanted != peak if plan["exact"] else wanted > peak and not limit) or limit is not None and peak > limit:
                return self.note(
                    "plan", f"{where} limit={limit}: planned {wanted}, but the peak is {peak}", model, feed
                )
            with np.load(out) as arrays:
                if self.blame(outputs, [arrays[x.name] for x in outputs], k, f"{where} limit={limit}", isa, threads):
                    return
            if not plan["exact"] and limit is None:
                limits = [peak, (least + peak) // 2]
                bounded = command(
                    "plan", None, *(f"--assume={size['name']}={size['value']}" for size in ran["data_sizes"])
                )
                # A loop that fills a sequence changes its state's shape, so a branch on data inside it leaves no bound.
                if (
                    isinstance(bounded, dict)
                    and not bounded["upper_bound"]
                    and b"Sequence" in model.SerializeToString()
                ):
                    return self.counts.update(["plans with no bound"])
                if isinstance(bounded, str) or not bounded["upper_bound"] or bounded["devices"][0]["peak_bytes"] < peak:
                    return self.note("plan", f"{where}: the peak is {peak}, but the bound is {bounded}", model, feed)
                if isinstance(refusal := command("run", bounded["devices"][0]["minimum_limit_bytes"]), str):
                    return self.note("limit", f"{where}: under the least limit of its bound: {refusal}", model, feed)
        if plan["exact"] and least and not isinstance(command("run", least - 1), str):
            self.note("limit", f"{where}: runs one byte below its least limit of {least}", model, feed)

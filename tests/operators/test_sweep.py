"""The sweep of `bench` leaves no operator out. Nothing is timed here."""

import re

from conftest import ROOT


def test_every_operator_has_a_case(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    from sweep_cases import CASES, WITHOUT_CPU_PEER, WITHOUT_PEER
    from sweep_model import operators

    _, standard, microsoft, classical = (ROOT / "docs/operators.md").read_text().split("\n## ")
    row = re.compile(r"^\| (\w+) \| (\d+)", re.MULTILINE)
    first = {name: int(opset) for name, opset in row.findall(standard)}
    supported = set(first) | {f"ms.{name}" for name, _ in row.findall(microsoft)}
    supported |= {f"ml.{name}" for name, _ in row.findall(classical)}
    assert set().union(*map(operators, CASES)) == supported - {*WITHOUT_PEER, *WITHOUT_CPU_PEER}
    assert len(set(CASES)) == len(CASES)
    # ONNX Runtime has every operator up to opset 27.
    assert all(first[name] > 27 for name in WITHOUT_PEER)

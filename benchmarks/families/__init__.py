"""Holds one model of each family against its target for speed."""

from benchmarks.harness.report import Row


def figure(what: str, ours: str, against: str, ratio: float, target: float, form: str = "{:.2f} x") -> Row:
    ratios = {"Ratio": form.format(ratio), "Target": form.format(target), "Met": "yes" if ratio >= target else "no"}
    return {"What": what, "Ours": ours, "Against": against} | ratios

"""Writes the timings as Markdown."""

from benchmarks.encoders.cases import Case
from benchmarks.encoders.engines import ENGINES
from benchmarks.encoders.timing import Entrant
from benchmarks.report import table
from benchmarks.results import DEFAULT_SETTING

BASELINES = {"float32": "float32", "openvino": "OpenVINO"}


def markdown(cases: list[Case], entrants: list[Entrant], labels: list[int]) -> str:
    """The last case is the one that `labels` belong to."""
    engines = dict.fromkeys(entrant.engine for entrant in entrants)
    times, ratios, notes = [], [], []
    for engine in engines:
        title = ENGINES[engine].title
        best = {case.title: _fastest(entrants, engine, case) for case in cases}
        predictions = best[cases[-1].title].predictions(cases[-1])
        accuracy = sum(given == label for given, label in zip(predictions, labels, strict=True)) / len(labels)
        cells = {f"{case}, ms": f"{entrant.seconds[case] * 1000:,.1f}" for case, entrant in best.items()}
        times.append({"Engine": title, **cells, "Accuracy": f"{accuracy:.2%}"})
        if settings := [f"{one.setting} for {case}" for case, one in best.items() if one.setting != DEFAULT_SETTING]:
            notes.append(f"{title}: {', '.join(settings)}.")
        for baseline, name in BASELINES.items():
            if baseline in engines and engine not in (baseline, "float32"):
                row = {"Speed": f"{title}, against {name}"}
                for case in cases:
                    theirs = _fastest(entrants, baseline, case).seconds[case.title]
                    row[case.title] = f"{theirs / best[case.title].seconds[case.title]:.2f} x"
                ratios.append(row)
    return "\n\n".join([*(table(rows) for rows in (times, ratios) if rows), *notes])


def _fastest(entrants: list[Entrant], engine: str, case: Case) -> Entrant:
    timed = [entrant for entrant in entrants if entrant.engine == engine and case.title in entrant.seconds]
    return min(timed, key=lambda entrant: entrant.seconds[case.title])

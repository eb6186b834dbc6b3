"""A measured ratio beside its target."""

from dataclasses import dataclass

from benchmarks.report import table


@dataclass(frozen=True)
class Figure:
    what: str
    ours: str
    against: str
    ratio: float
    target: float
    is_share: bool = False

    def cells(self) -> dict[str, str]:
        form = "{:.1%}" if self.is_share else "{:.2f} x"
        ratios = {"Ratio": form.format(self.ratio), "Target": form.format(self.target)}
        verdict = {"Met": "yes" if self.ratio >= self.target else "no"}
        return {"What": self.what, "Ours": self.ours, "Against": self.against} | ratios | verdict


def markdown(figures: list[Figure]) -> str:
    return table([figure.cells() for figure in figures])

"""The failures that a group is known to have on a device, and the verdict on a run."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from ci import Refusal
from ci.results import Result


@dataclass(frozen=True)
class Baseline:
    measured_with: dict[str, str]
    failed: int
    failures: list[str]

    @classmethod
    def of(cls, result: Result) -> "Baseline":
        facts = {name: result.run.facts.get(name, "") for name in ("Models", "torch", "transformers")}
        failures = list(result.named("failed"))
        return cls(facts, len(failures), failures)

    @classmethod
    def read(cls, path: Path) -> "Baseline | None":
        if not path.exists():
            return None
        try:
            baseline = cls(**json.loads(path.read_bytes()))
            names = len(set(baseline.failures))
        except (ValueError, TypeError) as error:
            raise Refusal(f"{path} is not a baseline ({error}): record it again.") from error
        if names != baseline.failed:
            raise Refusal(f"{path} counts {baseline.failed} failures but names {names}: record it again.")
        return baseline

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=2) + "\n")
        partial.replace(path)


@dataclass(frozen=True)
class Verdict:
    group: str
    result: Result | None
    baseline: Baseline | None

    @classmethod
    def read(cls, group: str, results: Path, baselines: Path) -> "Verdict":
        result = Result.read(results / group)
        return cls(group, result, Baseline.read(baseline_path(baselines, group, result)) if result else None)

    def problems(self) -> list[tuple[str, str]]:
        """What fails the job: each a kind, and a test or a detail."""
        if self.result is None:
            return [("not run", "the group left no result")]
        if self.result.run.absent:
            return []
        defects = self.result.defects()
        failed, known = self.result.named("failed"), set(self.baseline.failures if self.baseline else ())
        found = defects + [("new failure", test) for test in failed if test not in known]
        for test in sorted(known - failed.keys()):
            outcome, _ = self.result.tests.get(test, ("gone", ""))
            if outcome == "passed":
                found.append(("new pass", test))
            elif not defects:  # A crash already explains the tests that never ran.
                found.append((f"known failure is {outcome}", test))
        return found

    def describe(self) -> str:
        if self.result and self.result.run.absent:
            return "not in this version"
        word = "FAILED" if self.problems() else "passed"
        return f"{word} (no baseline, so no test may fail)" if self.result and not self.baseline else word


def baseline_path(baselines: Path, group: str, result: Result) -> Path:
    return baselines / result.run.device / f"{group}.json"

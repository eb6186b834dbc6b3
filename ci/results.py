"""What a group's run left in its folder."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

RUN = "run.json"
EVENTS = "events.jsonl"
# A test reports several times: for its setup, its subtests, its call and its teardown. The last of these counts.
OUTCOMES = ("skipped", "passed", "failed", "error", "crashed")


@dataclass
class Run:
    device: str
    facts: dict[str, str]
    arguments: list[str]
    absent: bool = False  # An optional group that this version of Transformers lacks.
    status: int | None = None  # None until pytest has ended.

    def save(self, folder: Path) -> None:
        partial = folder / f"{RUN}.partial"
        partial.write_text(json.dumps(asdict(self), indent=2) + "\n")
        partial.replace(folder / RUN)


@dataclass
class Result:
    run: Run
    tests: dict[str, tuple[str, str]] = field(default_factory=dict)  # The outcome and its reason, by name.
    started: list[str] = field(default_factory=list)
    collected: int | None = None  # None if the session never finished.

    @classmethod
    def read(cls, folder: Path) -> "Result | None":
        if not (folder / RUN).is_file():
            return None
        result = cls(Run(**json.loads((folder / RUN).read_text())))
        if (folder / EVENTS).is_file():
            for line in (folder / EVENTS).read_text().split("\n")[:-1]:  # A crash may have cut the last one short.
                result.add(**json.loads(line))
        return result

    def add(self, event: str, test: str = "", reason: str = "", collected: int = 0) -> None:
        if event == "started":
            self.started.append(test)
        elif event == "finished":
            self.collected = collected
        elif test not in self.tests or OUTCOMES.index(event) > OUTCOMES.index(self.tests[test][0]):
            self.tests[test] = (event, reason)

    def named(self, outcome: str) -> dict[str, str]:
        """The tests that ended so, with their reasons."""
        return {test: reason for test, (ended, reason) in sorted(self.tests.items()) if ended == outcome}

    def counts(self) -> Counter[str]:
        return Counter(outcome for outcome, _ in self.tests.values())

    def defects(self) -> list[tuple[str, str]]:
        """Why no baseline can excuse this run, or be recorded from it: each a kind, and a test or a detail."""
        counts, status = self.counts(), self.run.status
        found = [(outcome, test) for outcome in ("crashed", "error") for test in self.named(outcome)]
        ending = "pytest was stopped" if status is None else f"pytest exited with {status}"
        if self.collected is None or status is None:
            place = f"in {self.started[-1]}" if self.started else "before its first test"
            return [*found, ("crashed", f"{ending} {place}")]
        if len(self.started) < self.collected:
            return [*found, ("crashed", f"{ending} after {len(self.started)} of {self.collected} tests")]
        # Transformers' conftest.py turns pytest's status for an empty run into 0, so the status can't tell.
        if not found and status in (0, 5) and not counts["passed"] + counts["failed"]:
            return [("empty", "every test was skipped" if counts["skipped"] else "no test was collected")]
        if status != (1 if found or counts["failed"] else 0):
            found.append(("crashed", f"{ending}, which its tests don't explain"))
        return found

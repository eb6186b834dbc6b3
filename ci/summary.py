"""The tables of a run, in GitHub's Markdown."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ci.baseline import Verdict

# GitHub drops a step's summary of over 1 MiB, and there are six tables.
STEP_TABLE_BYTES = 170_000
LONGEST_REASON = 300

Row = Sequence[str | int]


def summary(verdicts: list[Verdict], table_bytes: float = math.inf) -> str:
    tables = {
        "Results": (("Group", "Verdict", "Passed", "Failed", "Known to fail", "Errors", "Skipped"), counts),
        "What fails the job": (("Group", "Problem", "Test or detail"), problems),
        "Versions and environment": (("Name", "Value", "Groups"), facts),
        "Failures": (("Group", "Test", "Outcome", "Reason"), failures),
        "Reasons for skips": (("Group", "Tests", "Reason"), skip_reasons),
        "Skips": (("Group", "Test", "Reason"), skips),
    }
    return "\n".join(table(title, head, list(rows(verdicts)), table_bytes) for title, (head, rows) in tables.items())


def counts(verdicts: list[Verdict]) -> Iterator[Row]:
    for verdict in verdicts:
        if verdict.result and not verdict.result.run.absent:
            n, known = verdict.result.counts(), verdict.baseline.failed if verdict.baseline else ""
            figures: Row = (n["passed"], n["failed"], known, n["error"] + n["crashed"], n["skipped"])
        else:
            figures = [""] * 5
        yield verdict.group, verdict.describe(), *figures


def problems(verdicts: list[Verdict]) -> Iterator[Row]:
    for verdict in verdicts:
        for kind, detail in verdict.problems():
            yield verdict.group, kind, code(detail)


def facts(verdicts: list[Verdict]) -> Iterator[Row]:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for verdict in verdicts:
        known = dict(verdict.result.run.facts) if verdict.result else {}
        if verdict.result and verdict.result.run.arguments:
            known["pytest's arguments"] = " ".join(verdict.result.run.arguments)
        if verdict.baseline:
            known |= {f"The baseline's {name}": value for name, value in verdict.baseline.measured_with.items()}
        for fact in known.items():
            groups[fact].append(verdict.group)
    for (name, value), names in groups.items():
        yield code(name), code(value), "all" if len(names) == len(verdicts) else ", ".join(names)


def failures(verdicts: list[Verdict]) -> Iterator[Row]:
    for outcome in ("crashed", "error", "failed"):
        for verdict in verdicts:
            for test, reason in verdict.result.named(outcome).items() if verdict.result else ():
                yield verdict.group, code(test), outcome, code(reason[:LONGEST_REASON])


def skip_reasons(verdicts: list[Verdict]) -> Iterator[Row]:
    for (group, reason), names in sorted(skipped(verdicts).items(), key=lambda item: -len(item[1])):
        yield group, len(names), code(reason)


def skips(verdicts: list[Verdict]) -> Iterator[Row]:
    """The rarest reasons come first, since `models` alone skips more tests than a step's summary holds."""
    for (group, reason), names in sorted(skipped(verdicts).items(), key=lambda item: len(item[1])):
        for name in names:
            yield group, code(name), code(reason)


def skipped(verdicts: list[Verdict]) -> dict[tuple[str, str], list[str]]:
    """The tests, by their group and reason."""
    tests: dict[tuple[str, str], list[str]] = defaultdict(list)
    for verdict in verdicts:
        for test, reason in verdict.result.named("skipped").items() if verdict.result else ():
            tests[verdict.group, reason[:LONGEST_REASON]].append(test)
    return tests


def table(title: str, head: Row, rows: list[Row], room: float) -> str:
    if not rows:
        return f"## {title}\n\nNone.\n"
    lines = [f"## {title}\n", line(head), line(["---"] * len(head))]
    for shown, row in enumerate(rows):
        room -= len(line(row).encode()) + 1
        if room < 0:
            lines.append(f"\n{len(rows) - shown} more rows are in the artifact's summary.md.")
            break
        lines.append(line(row))
    return "\n".join(lines) + "\n"


def line(row: Row) -> str:
    return f"| {' | '.join(map(str, row))} |"


def code(text: str) -> str:
    """A code span, in which nothing is markup, and which can't end its cell or its row."""
    text = "".join(letter if letter.isprintable() else " " for letter in text).strip().replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if text else ""

"""The groups of tests. Each is one run of pytest, with a baseline of its own."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Group:
    name: str
    pattern: str
    arguments: tuple[str, ...] = ()
    optional: bool = False  # Only some versions of Transformers have it.
    ours: bool = False  # It lies in this repository, not in Transformers'.

    def paths(self, root: Path) -> list[str]:
        return sorted(str(path) for path in root.glob(self.pattern))


GROUPS = {
    group.name: group
    for group in (
        Group("top", "tests/*.py"),
        Group("generation", "tests/generation"),
        Group("models", "tests/models"),
        Group("backbone", "tests/models", ("-k", "backbone")),
        Group("pipelines", "tests/pipelines"),
        Group("trainer", "tests/trainer"),
        Group("utils", "tests/utils"),
        Group("benchmark", "tests/benchmark", optional=True),
        Group("ours", "tests/devices", ours=True),
    )
}

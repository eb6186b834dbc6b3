"""An engine is a converted model and a runner for it. Each of its settings gets a worker."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.harness.report import progress
from benchmarks.harness.venvs import python_of
from benchmarks.harness.worker import Worker

Entrant = tuple[str, str]  # An engine's name, and one of its settings.
ONLY_SETTING = "default"


@dataclass(frozen=True)
class Engine:
    title: str
    runner: str
    folder: Path
    peer: str | None = None  # In whose venv it runs.
    environment: dict[str, str] = field(default_factory=dict)
    # Options for the runner, by name. The best depends on the CPU and the model, so all are tried.
    settings: dict[str, dict[str, Any]] = field(default_factory=lambda: {ONLY_SETTING: {}})


@contextmanager
def started(engines: Mapping[str, Engine], options: Namespace, **shared: Any) -> Iterator[dict[Entrant, Worker]]:
    """Every runner is given `shared`, the threads and its setting."""
    with ExitStack() as stack:
        workers = {}
        for name, engine in engines.items():
            for setting, own in engine.settings.items():
                progress(f"Loading {name} ({setting})")
                worker = Worker(python_of(engine.peer, options.work_dir), engine.runner, engine.environment)
                workers[name, setting] = stack.enter_context(closing(worker))
                worker.call("load", engine.folder, threads=options.threads, **shared, **own)
        yield workers


def fastest(seconds: Mapping[Entrant, float]) -> dict[str, Entrant]:
    """Each engine at its best setting, so that no ratio rests on a trade-off that we chose for a peer."""
    return {name: min((each for each in seconds if each[0] == name), key=seconds.__getitem__) for name, _ in seconds}


def versions(workers: Mapping[Entrant, Worker]) -> str:
    return ", ".join(dict.fromkeys(each for worker in workers.values() for each in worker.call("versions")))

"""How each engine's model is made. Every function returns the folder to load."""

import sysconfig
from dataclasses import dataclass
from pathlib import Path

from benchmarks.commands import run
from benchmarks.conversion.cache import cached, digest
from benchmarks.conversion.gguf_f16 import write_f16
from benchmarks.conversion.torch_int4 import write_int4


@dataclass(frozen=True)
class Job:
    source: Path  # the float checkpoint
    cache: Path  # holds this checkpoint's conversions
    method: str
    calibration: Path | None


def float32(job: Job, python: Path) -> Path:
    return job.source


def torch_int4(job: Job, python: Path) -> Path:
    return cached(job.cache / "torch-int4", lambda folder: write_int4(job.source, folder))


def llama(job: Job, python: Path) -> Path:
    def write(folder: Path) -> None:
        f16 = folder / "f16.gguf"
        write_f16(job.source, f16)
        run(python, "-m", "benchmarks.conversion.gguf_q4_0", f16, folder / "q4_0.gguf")
        f16.unlink()

    return cached(job.cache / "llama-q4_0", write)


def openvino(job: Job, python: Path) -> Path:
    export: list[str | Path] = [python.with_name("optimum-cli"), "export", "openvino", "-m", job.source]
    export += ["--task", "text-generation-with-past", "--weight-format", "int4", "--group-size", "64", "--ratio", "1.0"]
    return cached(job.cache / "openvino-int4", lambda folder: run(*export, folder))


def ours(job: Job, python: Path) -> Path:
    """By default, the very command that the README gives."""
    name = f"ours-4-bits-{job.method}"
    quantize: list[str | Path] = [Path(sysconfig.get_path("scripts"), "optimum-cli"), "inc", "quantize"]
    quantize += ["-m", job.source, "--bits", "4", "--method", job.method]
    if job.calibration and job.method != "rtn":
        name += f"-{digest(job.calibration.read_bytes())}"
        quantize += ["--dataset", job.calibration, "--num-samples", "32", "--seq-len", "512"]
    return cached(job.cache / name, lambda folder: run(*quantize, "-o", folder))

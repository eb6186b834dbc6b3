"""Writes a comparison as Markdown."""

from collections.abc import Callable

from benchmarks.results import DEFAULT_SETTING, Comparison, Result


def markdown(comparison: Comparison) -> str:
    return "\n\n".join(part for part in (_heading(comparison), _table(comparison), _settings(comparison)) if part)


def table(rows: list[dict[str, str]]) -> str:
    """Each row maps headings to cells, and may leave some out."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, ["---"] + ["---:"] * (len(headings) - 1)]
    lines += [[row.get(heading, "") for heading in headings] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _heading(comparison: Comparison) -> str:
    method = f" Ours is quantized by {comparison.method}." if {"ours", "ours-general"} & {*comparison.results} else ""
    return (
        f"{comparison.model} on {comparison.cpu}, {comparison.threads} threads, "
        f"reading memory at {comparison.bandwidth / 1e9:.1f} GB/s.\n"
        f"{', '.join(comparison.versions)}.\n"
        f"A prompt of {comparison.prompt_tokens} tokens, then {comparison.new_tokens} new tokens, greedy, "
        f"best of {comparison.rounds}.{method}"
    )


def _table(comparison: Comparison) -> str:
    results = comparison.results.values()
    columns: dict[str, Callable[[Result], str]] = {
        "Engine": lambda result: result.title,
        "Prompt, tokens/s": lambda result: f"{result.prompt_rate:,.1f}",
        "Decode, tokens/s": lambda result: f"{result.decode_rate:,.1f}",
    }
    if ours := comparison.results.get("ours"):
        columns["Ours / this, prompt"] = lambda result: f"{ours.prompt_rate / result.prompt_rate:.2f}x"
        columns["Ours / this, decode"] = lambda result: f"{ours.decode_rate / result.decode_rate:.2f}x"
    columns |= {
        "Decode / memory limit": lambda result: (
            f"{result.tensor_bytes * result.decode_rate / comparison.bandwidth:.0%}"
        ),
        "Tensors, MB": lambda result: f"{result.tensor_bytes / 1e6:,.1f}",
        "Load, s": lambda result: f"{result.load_seconds:.2f}",
        "Peak memory, MB": lambda result: f"{result.peak_bytes / 1e6:,.0f}",
        "Peak / tensors": lambda result: f"{result.peak_bytes / result.tensor_bytes:.2f}x",
    }
    if any(result.kl is not None for result in results):
        columns["KL"] = lambda result: f"{result.kl:.3f}"
    return table([{heading: cell(result) for heading, cell in columns.items()} for result in results])


def _settings(comparison: Comparison) -> str:
    return "\n".join(
        f"- {result.title}: the prompt was fastest with {result.prompt_setting}, decode with {result.decode_setting}."
        for result in comparison.results.values()
        if result.decode_setting != DEFAULT_SETTING
    )

"""Writes the scores as Markdown."""

from benchmarks.accuracy.entry import Record
from benchmarks.accuracy.scoring import Score


def markdown(texts: list[str], float_score: Score, rows: list[tuple[Record, list[Score]]]) -> str:
    """Each text has a KL column. Perplexity is that on the first."""
    heading = ["Quantizer", "Tensors, MB", *(f"KL, {text}" for text in texts), f"Perplexity, {texts[0]}"]
    heading += ["Seconds", "CPU seconds", "Threads", "Peak memory, MB"]
    lines = [heading, ["---"] + ["---:"] * (len(heading) - 1)]
    lines.append(["float32", "", *[""] * len(texts), f"{float_score.perplexity:.2f}", "", "", "", ""])
    notes = list(dict.fromkeys(record.size_note for record, _ in rows if record.size_note))
    for record, scores in rows:
        mark = f" ({notes.index(record.size_note) + 1})" if record.size_note else ""
        lines.append(
            [
                record.title,
                f"{record.tensor_bytes / 1e6:,.1f}{mark}",
                *(f"{score.kl:.4f}" for score in scores),
                f"{scores[0].perplexity:.2f}",
                f"{record.duration.seconds:,.0f}",
                f"{record.duration.cpu_seconds:,.0f}",
                str(record.threads),
                f"{record.peak_bytes / 1e6:,.0f}" if record.peak_bytes else "",
            ]
        )
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join([table, *(f"({number}) Not a file: {note}." for number, note in enumerate(notes, 1))])

"""What calibration keeps of a layer's inputs, in memory that does not grow with the data, and the ranges it gives."""

import torch
import torch.nn.functional as F

SAMPLE_VALUES, FEWEST_ROWS, MOST_ROWS = 1 << 18, 64, 256
BINS, LEVELS = 4096, 256
PERCENTILE = 99.999
KL_CANDIDATES = 64


class Extremes:
    """Each input's lowest and highest value."""

    def __init__(self, inputs: int) -> None:
        self.low, self.high = torch.zeros(inputs), torch.zeros(inputs)

    def add(self, rows: torch.Tensor) -> None:
        self.low, self.high = self.low.minimum(rows.amin(0)), self.high.maximum(rows.amax(0))

    def magnitudes(self) -> torch.Tensor:
        return self.high.maximum(-self.low)

    def range(self, multipliers: torch.Tensor | None = None) -> tuple[float, float]:
        """Of all inputs, after `multipliers`, which are positive."""
        factor = 1 if multipliers is None else multipliers
        return float((self.low * factor).min()), float((self.high * factor).max())


class Sample:
    """Rows drawn evenly from all that were added: each gets a random key, and the lowest keys stay."""

    def __init__(self, inputs: int) -> None:
        self.size = min(max(SAMPLE_VALUES // inputs, FEWEST_ROWS), MOST_ROWS)
        self.rows, self.keys = torch.empty(0, inputs), torch.empty(0)
        self.generator = torch.Generator().manual_seed(0)

    def add(self, rows: torch.Tensor) -> None:
        keys, new = torch.rand(len(rows), generator=self.generator).topk(min(self.size, len(rows)), largest=False)
        keys = torch.cat([self.keys, keys])
        self.keys, kept = keys.topk(min(self.size, len(keys)), largest=False)
        self.rows = torch.cat([self.rows, rows[new]])[kept]


class Histogram:
    """Of values from -reach to reach. When a value lies beyond, pairs of bins merge and the reach doubles."""

    def __init__(self) -> None:
        self.counts, self.reach = torch.zeros(BINS, dtype=torch.float64), 0.0
        self.low = self.high = 0.0

    def add(self, values: torch.Tensor) -> None:
        low, high = map(float, values.aminmax())
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.reach = self.reach or max(high, -low)
        while self.reach < max(high, -low):
            self.counts, self.reach = F.pad(self.counts.view(-1, 2).sum(1), (BINS // 4, BINS // 4)), 2 * self.reach
        if self.reach:
            # Zeros, which ReLU gives in plenty, are exact on any grid.
            counts = values.histc(BINS, -self.reach, self.reach).double()
            counts[BINS // 2] = (counts[BINS // 2] - (values.numel() - values.count_nonzero())).clamp(min=0)
            self.counts = self.counts + counts

    def percentile_range(self, percentile: float = PERCENTILE) -> tuple[float, float]:
        """It leaves out a share of 100 - percentile at each end."""
        below = self.counts.cumsum(0)
        share = torch.tensor([100 - percentile, percentile], dtype=torch.float64) / 100
        first, last = torch.searchsorted(below, share * below[-1]).tolist()
        return self._range(first, last + 1)

    def kl_range(self) -> tuple[float, float]:
        """The range whose 256 levels lose the least information about the distribution (TensorRT's calibration)."""
        if not (filled := self.counts.nonzero().flatten().tolist()):
            return self.low, self.high
        middle = BINS // 2
        widest = max(middle - filled[0], filled[-1] + 1 - middle)
        reaches = torch.linspace(widest, min(LEVELS, widest), KL_CANDIDATES).round().int().tolist()
        spans = [(max(middle - reach, filled[0]), min(middle + reach, filled[-1] + 1)) for reach in reaches]
        return self._range(*min((span for span in spans if span[0] < span[1]), key=lambda span: self._kl(*span)))

    def _kl(self, first: int, end: int) -> float:
        inside = self.counts[first:end]
        clipped = inside.clone()
        clipped[0] += self.counts[:first].sum()
        clipped[-1] += self.counts[end:].sum()
        # Each level spreads its count evenly over those of its bins that hold anything.
        level, used = torch.arange(len(inside)) * LEVELS // len(inside), clipped > 0
        spread = (level.bincount(inside) / level.bincount(used.double()).clamp(min=1))[level]
        p, q = clipped[used] / clipped.sum(), (spread[used] / inside.sum().clamp(min=1)).clamp(min=1e-12)
        return float((p * (p / q).log()).sum())

    def _range(self, first: int, end: int) -> tuple[float, float]:
        width = 2 * self.reach / BINS
        return max(first * width - self.reach, self.low), min(end * width - self.reach, self.high)

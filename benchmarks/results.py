"""What a comparison finds. `--json` writes a `Comparison` field by field."""

from dataclasses import dataclass, field

DEFAULT_SETTING = "default"  # for an engine that has no others


@dataclass
class Trial:
    """One engine with one of its settings. Rates are in tokens a second, one for each round."""

    setting: str
    version: str
    tensor_bytes: int
    load_seconds: float
    peak_bytes: int = 0
    prompt_rates: list[float] = field(default_factory=list)
    decode_rates: list[float] = field(default_factory=list)


@dataclass
class Result:
    """An engine at its best. Sizes, load time and error are those of `decode_setting`."""

    title: str
    prompt_rate: float
    prompt_setting: str
    decode_rate: float
    decode_setting: str
    tensor_bytes: int
    load_seconds: float
    peak_bytes: int
    trials: list[Trial]
    kl: float | None = None

    @classmethod
    def best_of(cls, title: str, trials: list[Trial]) -> "Result":
        """Give each phase its best setting, so that no ratio rests on a trade-off that we chose for a peer."""
        prompt = max(trials, key=lambda trial: max(trial.prompt_rates))
        decode = max(trials, key=lambda trial: max(trial.decode_rates))
        return cls(
            title=title,
            prompt_rate=max(prompt.prompt_rates),
            prompt_setting=prompt.setting,
            decode_rate=max(decode.decode_rates),
            decode_setting=decode.setting,
            tensor_bytes=decode.tensor_bytes,
            load_seconds=decode.load_seconds,
            peak_bytes=decode.peak_bytes,
            trials=trials,
        )


@dataclass
class Comparison:
    model: str
    method: str
    cpu: str
    threads: int
    versions: list[str]
    prompt_tokens: int
    new_tokens: int
    rounds: int
    bandwidth: float  # bytes a second
    results: dict[str, Result]

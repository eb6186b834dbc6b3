"""`WeightPruningConfig`, with the arguments of Neural Compressor 2."""

import re
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

from .names import suggestion
from .pruning_plan import CRITERIA, PATTERN_LOCK, SCHEDULES, SPARSE_GPT, Pattern, PruningPlan
from .values import as_whole, read_choice, read_count, read_rate, read_share

PROGRESSIVE = "_progressive"
PRUNING_TYPES = (*CRITERIA, *(name + PROGRESSIVE for name in CRITERIA), PATTERN_LOCK, SPARSE_GPT)
KEYWORDS = {
    "criterion_type": None,
    "criterion_reduce_type": "mean",
    "reg_type": None,
    "parameters": {"reg_coeff": 0.0},
    "resume_from_pruned_checkpoint": False,
    "num_samples": 128,
}
COUNTS = ("start_step", "end_step", "pruning_frequency", "num_samples")


class WeightPruningConfig:
    """Each dict of `pruning_configs` describes one pruner. What it lacks comes from the other arguments.

    Those are attributes, both of the config and of its `weight_compression`.
    """

    def __init__(
        self,
        pruning_configs: Sequence[dict[str, Any]] = ({},),
        target_sparsity: float = 0.9,
        pruning_type: str = "snip_momentum",
        pattern: str = "4x1",
        op_names: Sequence[str] = (),
        excluded_op_names: Sequence[str] = (),
        backend: str | None = None,
        start_step: int = 0,
        end_step: int = 0,
        pruning_scope: str = "global",
        pruning_frequency: int = 1,
        min_sparsity_ratio_per_op: float = 0.0,
        max_sparsity_ratio_per_op: float = 0.98,
        sparsity_decay_type: str = "exp",
        pruning_op_types: Sequence[str] = ("Conv", "Linear"),
        low_memory_usage: bool = False,
        **kwargs: Any,
    ) -> None:
        named = {name: value for name, value in locals().items() if name not in ("self", "pruning_configs", "kwargs")}
        self._refuse_unknown(kwargs, ["pruning_configs", *named, *KEYWORDS])
        if not (isinstance(pruning_configs, list | tuple) and all(isinstance(each, dict) for each in pruning_configs)):
            raise ValueError(f"pruning_configs={pruning_configs!r} must be a list of dicts.")
        self.pruning_configs = [_with_whole_counts(each) for each in pruning_configs] or [{}]
        self.weight_compression = SimpleNamespace(**_with_whole_counts(named | KEYWORDS | kwargs))
        self.plans()

    def __getattr__(self, name: str) -> Any:
        if name not in (shared := self._shared()):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return shared[name]

    def __setattr__(self, name: str, value: Any) -> None:
        (self._shared() if name in self._shared() else vars(self)).update(_with_whole_counts({name: value}))

    def _shared(self) -> dict[str, Any]:
        """Empty while the config is being made, copied or unpickled."""
        return vars(vars(self).get("weight_compression", SimpleNamespace()))

    def _refuse_unknown(self, given: Collection[str], known: Collection[str]) -> None:
        for name in given:
            if name not in known:
                raise ValueError(f"{type(self).__name__} has no option {name!r}: {suggestion(name, known)}")

    def plans(self) -> list[PruningPlan]:
        shared = self._shared()
        for own in self.pruning_configs:
            self._refuse_unknown(own, shared)
        return [_read_plan(SimpleNamespace(**shared | own)) for own in self.pruning_configs]

    def to_dict(self) -> dict[str, Any]:
        return {"pruning_configs": self.pruning_configs} | self._shared()

    def __repr__(self) -> str:
        return f"WeightPruningConfig({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"


def read_pattern(value: Any) -> Pattern:
    name = str(value).lower()
    if name in (whole := {"mha": (None, None), "channelx1": (None, 1), "1xchannel": (1, None)}):
        return Pattern(name, *whole[name])
    if found := re.fullmatch(r"([1-9]\d*)([x:])([1-9]\d*)", name):
        first, second = int(found[1]), int(found[3])
        if found[2] == "x":
            return Pattern(name, first, second)
        if first < second:
            return Pattern(name, 1, second, zeros=first)
    raise ValueError(
        f"pattern={value!r} is not supported: use NxM such as '4x1', N:M with N below M such as '2:4', "
        "'channelx1', '1xchannel' or 'mha'."
    )


def _read_plan(given: SimpleNamespace) -> PruningPlan:
    if given.backend not in (None, "pytorch", "default"):
        raise ValueError(f"backend={given.backend!r} is not supported: pruning runs on PyTorch.")
    if given.low_memory_usage:
        raise ValueError("low_memory_usage=True is not supported: pruning_type='magnitude' keeps no scores.")
    kind = read_choice("pruning_type", given.pruning_type, PRUNING_TYPES)
    criterion = kind.removesuffix(PROGRESSIVE)
    if given.criterion_type not in (None, criterion):
        if criterion not in CRITERIA:
            raise ValueError(f"criterion_type={given.criterion_type!r} can't be used with pruning_type={kind!r}.")
        criterion = read_choice("criterion_type", given.criterion_type, CRITERIA)
    plan = PruningPlan(
        criterion=criterion,
        is_progressive=kind.endswith(PROGRESSIVE),
        reduction=read_choice("criterion_reduce_type", given.criterion_reduce_type, ("mean", "sum", "max")),
        pattern=read_pattern(given.pattern),
        target=read_share("target_sparsity", given.target_sparsity),
        least=read_share("min_sparsity_ratio_per_op", given.min_sparsity_ratio_per_op),
        most=read_share("max_sparsity_ratio_per_op", given.max_sparsity_ratio_per_op),
        is_global=read_choice("pruning_scope", given.pruning_scope, ("global", "local")) == "global",
        start=read_count("start_step", given.start_step, 0),
        end=read_count("end_step", given.end_step, 0),
        frequency=read_count("pruning_frequency", given.pruning_frequency),
        schedule=read_choice("sparsity_decay_type", given.sparsity_decay_type, SCHEDULES),
        names=_read_expressions("op_names", given.op_names),
        excluded_names=_read_expressions("excluded_op_names", given.excluded_op_names),
        types=_read_expressions("pruning_op_types", given.pruning_op_types),
        lasso=_read_lasso(given.reg_type, given.parameters),
        keeps_zeros=criterion == PATTERN_LOCK or bool(given.resume_from_pruned_checkpoint),
        samples=read_count("num_samples", given.num_samples),
    )
    if criterion != SPARSE_GPT and plan.samples != KEYWORDS["num_samples"]:
        raise ValueError(f"num_samples is for pruning_type='sparse_gpt', not {kind!r}.")
    if plan.lasso and (criterion == PATTERN_LOCK or plan.pattern.zeros):
        raise ValueError("reg_type='group_lasso' needs whole blocks to shrink: it can't go with N:M or pattern_lock.")
    if criterion != PATTERN_LOCK:
        _check_reachable(plan)
    return plan


def _check_reachable(plan: PruningPlan) -> None:
    pattern = plan.pattern
    if plan.end < plan.start:
        raise ValueError(f"end_step={plan.end} is before start_step={plan.start}.")
    if not plan.least <= plan.target <= plan.most or plan.target == 1:
        raise ValueError(
            f"target_sparsity={plan.target} can't be reached: it must be below 1, and from "
            f"min_sparsity_ratio_per_op={plan.least} to max_sparsity_ratio_per_op={plan.most}."
        )
    if pattern.zeros and pattern.inputs and plan.target > (limit := pattern.zeros / pattern.inputs):
        raise ValueError(f"target_sparsity={plan.target} can't be reached with {pattern.name}: use {limit:g} or less.")
    if plan.is_progressive and min(plan.frequency, plan.end - plan.start) < 2:
        raise ValueError(
            "Progressive pruning works between the steps of the schedule: it needs a pruning_frequency of 2 or more, "
            "and an end_step at least that far after start_step."
        )


def _read_lasso(kind: Any, parameters: Any) -> float:
    if not isinstance(parameters, dict) or parameters.keys() - {"reg_coeff"}:
        raise ValueError(f"parameters={parameters!r} is not supported: its only key is 'reg_coeff'.")
    if kind is None:
        if parameters.get("reg_coeff"):
            raise ValueError("reg_coeff has no effect without reg_type='group_lasso'.")
        return 0.0
    read_choice("reg_type", kind, ("group_lasso",))
    return read_rate("reg_coeff", parameters.get("reg_coeff"))


def _read_expressions(argument: str, value: Any) -> tuple[str, ...]:
    try:
        return tuple(re.compile(each).pattern for each in ([value] if isinstance(value, str) else value or ()))
    except (re.error, TypeError) as error:
        raise ValueError(f"{argument}={value!r} must be a list of regular expressions: {error}.") from error


def _with_whole_counts(options: dict[str, Any]) -> dict[str, Any]:
    return {name: as_whole(value) if name in COUNTS else value for name, value in options.items()}

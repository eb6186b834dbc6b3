"""The last step of `best`: all scales and norms are tuned together, against the float model's predictions."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from tqdm.auto import tqdm

from ..kernels.matrix import Matrix
from ..nn.layers import find_holder
from ..weight import QuantizedWeight, Rounding
from .gradients import frozen
from .journal import Tensors
from .probe import run
from .sites import Site
from .state import float_parameters, replace_parameter
from .team import Team

# The float model's likeliest tokens are kept at each position, and all the others as one.
KEPT_TOKENS = 128
EPOCHS = 2
# For the logarithms of 4-bit scales. Coarser grids have more to gain.
LEARNING_RATE = 2e-3
NORM_SHARE = 1.0
CHECKED_SHARE = 16  # One sample in this many is not tuned on, and decides whether the tuning is kept.


def predictions(model: Any, samples: list[torch.Tensor], team: Team) -> Tensors:
    own = {}
    indices = team.own(range(len(samples)))
    for index in tqdm(indices, desc="Noting the float predictions", unit="window", leave=False, disable=team.rank > 0):
        logits = run(model, samples[index][None]).logits[0]
        values, ids = logits.log_softmax(-1).topk(min(KEPT_TOKENS, logits.shape[-1] // 2))
        own |= {f"{index}/values": values, f"{index}/ids": ids.int()}
    return {name: tensor for part in team.gather(own) for name, tensor in part.items()}


class _TunedMatrix(Matrix):
    def __init__(self, site: Site, weight: QuantizedWeight, rounding: Rounding) -> None:
        self.site, self.start, self.rounding = site, weight, rounding
        self.outputs, self.inputs = weight.outputs, weight.inputs
        self.logs = torch.zeros(weight.scales.shape, requires_grad=True)

    def weight(self) -> QuantizedWeight:
        scales = self.start.scales
        return replace(self.start, scales=(scales * self.logs.detach().exp()).to(scales.dtype))

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        y = _Product.apply(x, self.logs, self)
        return y if bias is None else y + bias

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        return self.dequantize()[ids]

    def dequantize(self) -> torch.Tensor:
        return self.weight().dequantize()


class _Product(torch.autograd.Function):
    """Forward on the kernels. A weight is float only for its own step of the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, logs: torch.Tensor, matrix: _TunedMatrix) -> torch.Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(x)
        return matrix.site.pack(matrix.weight(), matrix.rounding).linear(x.detach()).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        matrix, values = ctx.matrix, ctx.matrix.dequantize()
        of_weight = gradient.reshape(-1, matrix.outputs).T @ ctx.saved_tensors[0].reshape(-1, matrix.inputs)
        return gradient @ values, of_weight.mul_(values).view(*matrix.logs.shape, -1).sum(-1), None


def tune(
    model: Any,
    weights: dict[Site, list[QuantizedWeight]],
    samples: list[torch.Tensor],
    teacher: Tensors,
    rounding: Rounding,
    team: Team,
    seed: int,
) -> dict[Site, list[QuantizedWeight]] | None:
    """The new weights, with the model's norms changed to go with them; or None if tuning made it no better."""
    matrices = {site: [_TunedMatrix(site, weight, rounding) for weight in each] for site, each in weights.items()}
    for site, each in matrices.items():
        site.hold(each, torch.float32)
    tied = model.all_tied_weights_keys
    norms = {
        name: parameter
        for name, parameter in float_parameters(model).items()
        if parameter.dim() == 1 and name.endswith("weight") and parameter.is_floating_point() and name not in tied
    }
    norm_logs = {name: torch.zeros_like(parameter, requires_grad=True) for name, parameter in norms.items()}

    def hold_norms(values: Callable[[str], torch.Tensor]) -> None:
        for name in norms:
            module, key = find_holder(model, name)
            module._parameters[key] = values(name)  # type: ignore[assignment]

    def divergence(index: int) -> torch.Tensor:
        hold_norms(lambda name: norms[name].detach() * norm_logs[name].exp())
        logits = run(model, samples[index][None]).logits[0]
        return _divergence(logits, teacher[f"{index}/values"], teacher[f"{index}/ids"].long())

    order = torch.randperm(len(samples), generator=(generator := torch.Generator().manual_seed(seed))).tolist()
    checked, tuned_on = order[: -(-len(order) // CHECKED_SHARE)], order[-(-len(order) // CHECKED_SHARE) :]
    steps = [tuned_on[i] for _ in range(EPOCHS) for i in torch.randperm(len(tuned_on), generator=generator).tolist()]
    groups = [
        {"params": [matrix.logs for matrix in each], "lr": _learning_rate(each[0].start.scheme.bits)}
        for each in matrices.values()
    ]
    groups.append({"params": list(norm_logs.values()), "lr": NORM_SHARE * sum(g["lr"] for g in groups) / len(groups)})  # type: ignore[misc]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12)
    count = -(-len(steps) // team.size)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 8, 1) * (1 - step / max(count, 1))
    )

    with frozen(model):
        before = team.total(sum(float(divergence(index)) for index in team.own(checked)))
        for step in tqdm(range(count), desc="Tuning scales and norms", unit="step", leave=False, disable=team.rank > 0):
            optimizer.zero_grad()
            for index in team.own(steps[step * team.size : (step + 1) * team.size]):
                with torch.enable_grad():
                    divergence(index).backward()
            for logs in (logs for group in optimizer.param_groups for logs in group["params"]):
                logs.grad = team.sum_(torch.zeros_like(logs) if logs.grad is None else logs.grad)
            optimizer.step()
            schedule.step()
        after = team.total(sum(float(divergence(index)) for index in team.own(checked)))
        hold_norms(norms.__getitem__)
    print("TUNE", before / len(checked), after / len(checked))
    if not (math.isfinite(after) and after < before):
        return None
    for name, logs in norm_logs.items():
        replace_parameter(model, name, norms[name].detach() * logs.detach().exp())
    return {site: [matrix.weight() for matrix in each] for site, each in matrices.items()}


def _learning_rate(bits: int) -> float:
    return LEARNING_RATE * 2.0 ** (4 - bits)


def _divergence(logits: torch.Tensor, expected: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """The mean KL, where `expected` has the log-probabilities of `ids`."""
    actual = logits.gather(1, ids) - logits.logsumexp(1, keepdim=True)
    expected_rest, actual_rest = ((1 - each.exp().sum(1)).clamp(min=1e-5) for each in (expected, actual))
    return ((expected.exp() * (expected - actual)).sum(1) + expected_rest * (expected_rest / actual_rest).log()).mean()

"""The last step of `best`: all scales and norms are tuned together, against the float model's predictions."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch.func import functional_call
from torch.optim.lr_scheduler import LambdaLR

from ....configuration.weight_spec import WeightSpec
from ....evaluation.fisher import frozen
from ....kernels.matrix import Matrix
from ....nn.layers import parameters_with_names
from ....weight import QuantizedWeight, Rounding
from ...blockwise import Blockwise
from ...calibration.samples import write_samples
from ...model.dummy_inputs import text_inputs
from ...model.probe import run
from ...model.state import replace_parameter
from ...model.targets import Target
from ...ranks import Ranks
from ...resume.journal import Tensors

EPOCHS, WARM_UP_STEPS = 2, 8
# For the logarithms of 4-bit scales. It doubles with each bit less.
LEARNING_RATE = 1e-3
CHECKED_SHARE = 24  # The last samples, one in this many, are not tuned on. They decide whether the tuning is kept.
# The likeliest tokens are kept at each position, and all the others as one.
KEPT_TOKENS = 128


class _TunedMatrix(Matrix):
    def __init__(self, target: Target, weight: QuantizedWeight, rounding: Rounding) -> None:
        self.target, self.start, self.rounding = target, weight, rounding
        self.outputs, self.inputs, self.device = weight.outputs, weight.inputs, weight.device
        self.logs = torch.zeros(weight.scales.shape, requires_grad=True, device=self.device)
        steps = replace(weight, scales=torch.ones_like(weight.scales)).dequantize()
        self.steps = steps.to(torch.int8 if weight.scheme.bits < 8 else torch.int16).view(*self.logs.shape, -1)

    def weight(self) -> QuantizedWeight:
        scales = self.start.scales
        return replace(self.start, scales=(scales * self.logs.detach().exp()).to(scales.dtype))

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        y = _Product.apply(x, self.logs, self)
        return y if bias is None else y + bias

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        return self.dequantize()[ids]

    def dequantize(self) -> torch.Tensor:
        return self.steps.float().mul_(self.weight().scales.float()[..., None]).flatten(1)


class _Product(torch.autograd.Function):
    """Forward on the kernels. A weight is float only for its own step of the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, logs: torch.Tensor, matrix: _TunedMatrix) -> torch.Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(x)
        return matrix.target.pack(matrix.weight(), matrix.rounding).linear(x.detach()).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        matrix, values = ctx.matrix, ctx.matrix.dequantize()
        of_weight = gradient.reshape(-1, matrix.outputs).T @ ctx.saved_tensors[0].reshape(-1, matrix.inputs)
        return gradient @ values, of_weight.mul_(values).view(*matrix.logs.shape, -1).sum(-1), None


def tune(blockwise: Blockwise, predictions: Tensors) -> None:
    """The tuned scales and norms are kept only if they make the model better."""
    model, spec, ranks = blockwise.model, blockwise.spec, blockwise.ranks
    assert spec.calibration
    matrices: dict[Target, list[_TunedMatrix]] = {}
    for target in (target for target in blockwise.schemes if not target.is_embedding):
        packed: list[Any] = blockwise.matrices[target]
        matrices[target] = [_TunedMatrix(target, each.unpack().to(target.device), spec.rounding) for each in packed]
        target.hold(matrices[target], torch.float32)
    if not matrices:
        return
    named = ((names[0], each) for each, names in parameters_with_names(model) if len(names) == 1 and each.dim() == 1)
    norms = {name: each for name, each in named if name.endswith("weight") and each.is_floating_point()}
    logs = {name: torch.zeros_like(values, requires_grad=True) for name, values in norms.items()}
    rates = {matrix: LEARNING_RATE * 2.0 ** (4 - matrix.start.scheme.bits) for matrix in chain(*matrices.values())}
    groups = [{"params": [matrix.logs], "lr": rate} for matrix, rate in rates.items()]
    groups.append({"params": list(logs.values()), "lr": sum(rates.values()) / len(rates)})

    def tuned_norms() -> Tensors:
        return {name: values.detach() * logs[name].exp() for name, values in norms.items()}

    def loss(index: int) -> torch.Tensor:
        return _divergence(model, tuned_norms(), predictions, index)

    def check() -> float:
        return ranks.total(sum(float(loss(index)) for index in ranks.own(range(tuned_on, count))))

    count = sum(name.endswith("/text") for name in predictions)
    tuned_on, generator = count - math.ceil(count / CHECKED_SHARE), torch.Generator().manual_seed(spec.calibration.seed)
    order = [index for _ in range(EPOCHS) for index in torch.randperm(tuned_on, generator=generator).tolist()]
    with frozen(model):
        before = check()
        _descend(torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12), loss, order, ranks)
        is_better = check() < before
    for name, values in tuned_norms().items() if is_better else ():
        replace_parameter(model, name, values.detach())
    for target, tuned in matrices.items():
        weights = (matrix.weight() if is_better else matrix.start for matrix in tuned)
        blockwise.hold(target, [target.pack_offloaded(weight, spec.rounding) for weight in weights])


def _descend(optimizer: Any, loss: Callable[[int], torch.Tensor], order: list[int], ranks: Ranks) -> None:
    """Each rank adds one sample to a step."""
    steps = math.ceil(len(order) / ranks.size)
    schedule = LambdaLR(optimizer, lambda step: min((step + 1) / WARM_UP_STEPS, 1) * (1 - step / steps))
    for step in ranks.progress(range(steps), "Tuning scales and norms", "step"):
        optimizer.zero_grad()
        for index in ranks.own(order[step * ranks.size : (step + 1) * ranks.size]):
            with torch.enable_grad():
                loss(index).backward()
        for logs in chain(*(group["params"] for group in optimizer.param_groups)):
            logs.grad = ranks.sum_(torch.zeros_like(logs) if logs.grad is None else logs.grad)
        optimizer.step()
        schedule.step()


def note_predictions(
    model: Any, spec: WeightSpec, targets: list[Target], samples: list[torch.Tensor], ranks: Ranks
) -> Tensors:
    """On the calibration text, then on half as much that is new: GPTQ has cancelled much of the error on the former."""
    assert spec.calibration
    new = replace(spec.calibration, samples=-(-len(samples) // 2), seed=spec.calibration.seed + 1)
    new = replace(new, length=max(map(len, samples)))
    samples = [*samples, *write_samples(model, replace(spec, calibration=new), targets, ranks)]
    own: Tensors = {}
    for index in ranks.progress(ranks.own(range(len(samples))), "Noting the float predictions", "window"):
        logits = run(model, samples[index][None]).logits[0]
        values, ids = logits.topk(min(KEPT_TOKENS, logits.shape[-1] // 2))
        values -= logits.logsumexp(1, keepdim=True)
        noted = {"text": samples[index].clone(), "values": values, "ids": ids.int()}
        own |= {f"{index}/{name}": tensor.cpu() for name, tensor in noted.items()}
    return {name: tensor for part in ranks.gather(own) for name, tensor in part.items()}


def _divergence(model: Any, norms: Tensors, predictions: Tensors, index: int) -> torch.Tensor:
    """The mean KL on one sample."""
    text, expected, ids = (predictions[f"{index}/{name}"].to(model.device) for name in ("text", "values", "ids"))
    logits = functional_call(model, norms, (), text_inputs(model, text[None]), tie_weights=False).logits
    actual = logits[0].log_softmax(1).gather(1, ids.long())
    expected_rest, actual_rest = ((1 - each.exp().sum(1)).clamp(min=1e-5) for each in (expected, actual))
    return ((expected.exp() * (expected - actual)).sum(1) + expected_rest * (expected_rest / actual_rest).log()).mean()

"""What `torch.compile` and `torch.export` must be told about packed weights."""

from functools import wraps
from typing import Any

from .tensor import MatrixTensor, refuse_graph


def spare_packed_weights(builder: Any) -> None:
    """Dynamo marks each parameter of a module as a static input of its graph, and fails on one that it has met before
    and that is no input. A packed weight is none: the tensors inside it are, and a GPU's are marked already.
    """
    if stock := getattr(builder.VariableBuilder, "mark_static_input", None):

        def mark_static_input(self: Any, value: Any, *args: Any, **kwargs: Any) -> None:
            if not isinstance(value, MatrixTensor):
                stock(self, value, *args, **kwargs)

        builder.VariableBuilder.mark_static_input = mark_static_input


def refuse_exported_experts(trace: Any) -> None:
    """Export would stop in the model's own code, with advice that can't help."""
    stock = trace._export

    @wraps(stock)
    def export(mod: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(weight, MatrixTensor) and weight.stacked for weight in mod.parameters()):
            refuse_graph("torch.export")
        return stock(mod, *args, **kwargs)

    trace._export = export

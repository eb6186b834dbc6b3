"""Lets `torch.compile` pass a packed weight that two modules share."""

from typing import Any

from .tensor import MatrixTensor


def spare_packed_weights(builder: Any) -> None:
    """Dynamo marks each parameter of a module as a static input of its graph, and fails on one that it has met before
    and that is no input. A packed weight is none: the tensors inside it are, and a GPU's are marked already.
    """
    if stock := getattr(builder.VariableBuilder, "mark_static_input", None):

        def mark_static_input(self: Any, value: Any, *args: Any, **kwargs: Any) -> None:
            if not isinstance(value, MatrixTensor):
                stock(self, value, *args, **kwargs)

        builder.VariableBuilder.mark_static_input = mark_static_input

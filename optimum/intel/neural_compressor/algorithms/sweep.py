"""The inner loop that GPTQ and its refinement share: rounding inputs one after another."""

import numpy as np
import torch


def round_in_turn(
    targets: torch.Tensor,
    origins: torch.Tensor,
    coupling: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    max_code: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rounds each row of `targets` [inputs, outputs], after the earlier rows have pushed it aside.

    A row pushes by its distance from its origin.
    coupling[i, j] is how much of row j's push moves row i. `scales` and `zeros` are like `targets`.
    Returns the codes less their zero points, and the pushes.
    """
    # There are very many steps, each tiny, and NumPy's calls cost a fraction of PyTorch's, on a GPU too.
    device, zeros = targets.device, zeros.cpu()
    values, weights, sizes = (part.contiguous().cpu().numpy() for part in (targets, coupling, scales))
    lowest, highest = (-zeros).numpy(), (max_code - zeros).numpy()
    starts = origins.cpu().numpy()
    steps, pushes = np.empty_like(values), np.empty_like(values)
    for row, step in enumerate(steps):
        value = values[row] + np.einsum("i,io->o", weights[row, :row], pushes[:row])
        np.rint(value / sizes[row], out=step)
        np.minimum(np.maximum(step, lowest[row], out=step), highest[row], out=step)
        np.subtract(step * sizes[row], starts[row], out=pushes[row])
    return torch.from_numpy(steps).to(device), torch.from_numpy(pushes).to(device)

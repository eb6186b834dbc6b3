"""The processes that share one quantization under `torchrun`. A lone process is rank 0 of 1."""

import functools
import io
import os
import pickle
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tqdm.auto import tqdm

from ..atomic import locked
from ..kernels.devices import CPU
from .offload.heap import trim_heap

SWITCH = "OPTIMUM_INC_DISTRIBUTED"
# One rank may wait while another solves a very large layer. A rank that dies is noticed at once.
PATIENCE = timedelta(hours=24)

Item = TypeVar("Item")
Result = TypeVar("Result")


class Ranks:
    def __init__(self, group: Any = None, device: torch.device = CPU) -> None:
        self.group, self.device = group, device
        self.rank, self.size = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))

    def on(self, device: torch.device) -> "Ranks":
        """What other ranks send from their GPUs arrives on `device`."""
        return Ranks(self.group, device)

    def own(self, items: Sequence[Item]) -> list[Item]:
        return list(items[self.rank :: self.size])

    def share(self, jobs: Sequence[Item], costs: Sequence[float], do: Callable[[Item], Result]) -> list[Result]:
        """Each job is done by one rank, so that all end at about the same time, and every rank gets all results."""
        trim_heap()  # So that the first job, too, starts without the holes that earlier work left.
        loads, own = [0.0] * self.size, {}
        for index in sorted(range(len(jobs)), key=lambda index: -costs[index]):
            rank = loads.index(min(loads))
            loads[rank] += costs[index]
            if rank == self.rank:
                own[index] = do(jobs[index])
                trim_heap()
        results = {index: result for part in self.gather(own) for index, result in part.items()}
        return [results[index] for index in range(len(jobs))]

    def progress(self, items: Any, description: str, unit: str, **options: Any) -> tqdm:
        """Only the first rank shows its bar."""
        quiet = {"disable": True} if self.rank else {}
        return tqdm(items, desc=description, unit=unit, leave=False, **options, **quiet)

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(on_cpu := tensor.cpu(), group=self.group)
            tensor.copy_(on_cpu)
        return tensor

    def total(self, number: float) -> float:
        return self.sum_(torch.tensor([number], dtype=torch.float64)).item()

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item, on every rank."""
        if self.size == 1:
            return [item]
        sent = [b""] * self.size
        _TensorPickler(stream := io.BytesIO()).dump(item)
        dist.all_gather_object(sent, stream.getvalue(), group=self.group)
        return [_TensorUnpickler(each, self.device).load() for each in sent]

    def locking(self, output: str | os.PathLike[str] | None) -> AbstractContextManager[None]:
        """Refuses an output that another run is writing. The first rank holds the lock for all."""
        return locked(output) if output is not None and self.rank == 0 else nullcontext()

    def wait(self) -> None:
        self.total(0)


class _TensorPickler(pickle.Pickler):
    """Sends a GPU's tensors without the number of their GPU."""

    def persistent_id(self, value: Any) -> list[torch.Tensor] | None:
        return [value.cpu()] if isinstance(value, torch.Tensor) and not value.is_cpu else None


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, sent: bytes, device: torch.device) -> None:
        super().__init__(io.BytesIO(sent))
        self.device = device

    def persistent_load(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        return tensors[0].to(self.device)


def current_ranks() -> Ranks:
    launched = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ
    if os.environ.get(SWITCH) == "0" or not dist.is_available() or not (launched or dist.is_initialized()):
        return Ranks()
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=PATIENCE)
    return _ranks_within(dist.group.WORLD)


@functools.cache
def _ranks_within(world: Any) -> Ranks:
    # A group of our own: the program's may be for GPUs only, or give up after minutes.
    return Ranks(dist.new_group(backend="gloo", timeout=PATIENCE))

"""Damage to a saved folder. Functions of a path and a `Random` change that file in one way, and say what they did."""

import json
import random

import torch
from safetensors.torch import load_file, save_file

from tests.tiny import relative_error

GONE = object()
ODD_VALUES = [GONE, None, True, False, -1, 0, 3, 0.5, 2**40, 10**30, float("nan"), "", "x", [], [1], {}, {"x": 1}]
TENSOR_CHANGES = {
    "removed": lambda tensor: GONE,
    "shortened": lambda tensor: tensor[:-1],
    "emptied": lambda tensor: tensor[:0],
    "doubled": lambda tensor: torch.cat([tensor, tensor]),
    "given an axis": lambda tensor: tensor[None],
    "made one value": lambda tensor: tensor.flatten()[0],
    "made int16": lambda tensor: tensor.to(torch.int16),
    "made bool": lambda tensor: tensor.bool(),
    "made NaN": lambda tensor: torch.full(tensor.shape, torch.nan),
}


def change_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def change_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def places_in(values, path=()):
    """The path of each value in `values`, at any depth. Of a list, only the first two."""
    keys = values if isinstance(values, dict) else range(len(values))[:2] if isinstance(values, list) else ()
    for key in keys:
        yield (*path, key)
        yield from places_in(values[key], (*path, key))


def put(values, place, value):
    for key in place[:-1]:
        values = values[key]
    if value is GONE:
        del values[place[-1]]
    else:
        values[place[-1]] = value


def remove(path, choose):
    path.unlink()
    return f"{path.name} removed"


def cut_short(path, choose):
    content = path.read_bytes().rstrip()
    path.write_bytes(content[: (kept := int(len(content) * choose.random() ** 3))])
    return f"{path.name} cut to {kept} bytes"


def zero_the_tail(path):
    """As a download leaves it that took its room first, and then broke off."""
    content = path.read_bytes()
    path.write_bytes(content[:-2000].ljust(len(content), b"\0"))


def flip_a_bit(path, choose):
    content = bytearray(path.read_bytes())
    content[(place := choose.randrange(len(content)))] ^= 1 << choose.randrange(8)
    path.write_bytes(content)
    return f"byte {place} of {path.name} changed"


def change_a_value(path, choose, within=()):
    values = json.loads(path.read_bytes())
    place = choose.choice([place for place in places_in(values) if place[: len(within)] == within])
    put(values, place, value := choose.choice(ODD_VALUES))
    path.write_text(json.dumps(values))
    return f"{place} of {path.name} {'removed' if value is GONE else f'set to {value!r}'}"


def change_a_tensor(path, choose):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    name, change = choose.choice(sorted(tensors)), choose.choice(list(TENSOR_CHANGES))
    put(tensors, [name], TENSOR_CHANGES[change](torch.atleast_1d(tensors[name])))
    save_file(tensors, path, metadata={"format": "pt"})
    return f"{name} of {path.name} {change}"


def count_refusals(run, folder, damages, cases, tolerance=0):
    """`damages` are pairs of a pattern of file names and a function of this file. `run(folder)` gives a tensor.

    After each damage it must give what it gave before, or an error that names the folder or the file.
    """
    expected, refusals = run(folder), 0
    for seed in range(cases):
        choose, (pattern, damage) = random.Random(seed), damages[seed % len(damages)]
        whole = (path := choose.choice(sorted(folder.glob(pattern)))).read_bytes()
        what = damage(path, choose)
        try:
            assert relative_error(run(folder), expected) <= tolerance, what
        except (ValueError, OSError) as error:
            assert str(folder) in str(error) or path.name in str(error), f"{what}: {error}"
            refusals += 1
        path.write_bytes(whole)
    return refusals

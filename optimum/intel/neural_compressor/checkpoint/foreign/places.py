"""Which parameter of a model a stored tensor is for, by Transformers' own rules for names."""

import re
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from ..weight_files import renamer, spellings

# The steps of a rule that only stacks experts, or also joins their gate and up layers.
STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
EXPERT = re.compile(r"\.(\d{1,9})\.\w+\.weight$")


class Place(NamedTuple):
    name: str
    is_rearranged: bool = False  # In some way other than stacking.
    expert: int | None = None
    part: int = 0  # An expert's outputs come in `parts` stretches.
    parts: int = 1


class Places:
    def __init__(self, model: Any) -> None:
        self.names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        self.model, self.rename = model, renamer(model)
        self.rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightConverter)]

    def find(self, key: str) -> Place | None:
        renamed = self.rename(key)
        for rule in self.rules:
            target, pattern = rule.rename_source_key(renamed)
            if pattern and (name := self._own(target)):
                steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
                if steps not in STACKING or not (expert := EXPERT.search(renamed)):
                    return Place(name, is_rearranged=True)
                patterns = rule.source_patterns
                return Place(name, False, int(expert[1]), patterns.index(pattern), len(patterns))
        name = self._own(renamed) or self._own(key)
        return Place(name) if name else None

    def _own(self, name: str) -> str | None:
        return next((each for each in spellings(self.model, name) if each in self.names), None)

"""The `forward` of a quantized language model: native where it can be, and the model's own code otherwise."""

from typing import Any

import torch
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from .cache import NativeLayer, adopt, is_adoptable
from .plan import Plan
from .planned import PlannedForward, is_switched_on

CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
SERVED = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "cache", "past_key_values"),
    *("use_cache", "logits_to_keep", "return_dict"),
}


class NativeForward(PlannedForward):
    def make_plan(self) -> Plan:
        return Plan(self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and is_switched_on() and len(args) <= len(self.names):
            inputs = dict(zip(self.names, args, strict=False), **kwargs)
            plan = self.plan_for(inputs)
            if isinstance(plan, Plan):
                return self._run(plan, **{name: value for name, value in inputs.items() if name in SERVED})
            self.say_slow(plan)
        return self.__wrapped__(*args, **kwargs)

    def plan_for(self, inputs: dict[str, Any]) -> Plan | str:
        """Or why this call can't be native."""
        plan = "it is in training mode" if self.model.training else self.current_plan()
        if isinstance(plan, str):
            return plan
        return self._call_obstacle({name: value for name, value in inputs.items() if value is not None}) or plan

    def _call_obstacle(self, given: dict[str, Any]) -> str | None:
        if obstacle := self.common_obstacle(given, self.model.config):
            return obstacle
        if others := given.keys() - SERVED - {"tokenizer"}:  # `generate` passes it on, and no model reads it.
            return f"it was given {', '.join(sorted(others))}"
        cache = given.get("cache", given.get("past_key_values"))
        if cache is not None and not is_adoptable(cache):
            return "its cache is not a plain DynamicCache"
        keys = (
            getattr(layer, "keys", None) for layer in getattr(cache, "layers", ()) if type(layer) is not NativeLayer
        )
        if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in keys):
            return "its cache needs gradients"
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        if mask is not None and (not isinstance(mask, torch.Tensor) or mask.dim() != 2):
            return "its attention mask is not [batch, tokens]"
        if not isinstance(given.get("logits_to_keep", 0), int):
            return "logits_to_keep is not a number"
        if mask is None and cache is None and positions is not None and (positions.diff() != 1).any():
            return "its rows hold several sequences each"
        return None

    def _run(
        self,
        plan: Plan,
        input_ids: torch.Tensor | None = None,
        inputs_embeds: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int | None = 0,
        return_dict: bool | None = None,
    ) -> Any:
        config = self.model.config
        batch, tokens = _input_shape(input_ids, inputs_embeds, plan.width)
        cache = past_key_values if cache is None else cache
        if cache is None and (config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache()
        count = len(plan.heads)
        layers = [NativeLayer(plan.dtype) for _ in range(count)] if cache is None else adopt(cache, count, plan.dtype)
        past = layers[0].length

        if position_ids is None:
            position_ids, lowest, highest = torch.arange(past, past + tokens)[None], past, past + tokens - 1
        elif position_ids.shape not in ((1, tokens), (batch, tokens)):
            raise ValueError(f"position_ids are {list(position_ids.shape)}, but the input is {[batch, tokens]}.")
        else:
            lowest, highest = map(int, position_ids.aminmax())
        position_ids = position_ids.expand(batch, tokens)
        if attention_mask is not None:
            attention_mask = (attention_mask[:, : past + tokens] != 0).contiguous()
            if attention_mask.shape == (batch, past + tokens) and attention_mask.all():
                attention_mask = None
        kept = len(range(tokens)[-(logits_to_keep or 0) :])
        logits = plan.forward(input_ids, inputs_embeds, position_ids, (lowest, highest), attention_mask, layers, kept)
        loss = None if labels is None else self.model.loss_function(logits, labels, vocab_size=logits.shape[-1])
        output = plan.output_class(loss=loss, logits=logits, **{CACHE: cache})
        return output if (config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def _input_shape(ids: torch.Tensor | None, embeddings: torch.Tensor | None, width: int) -> tuple[int, int]:
    given = ids if embeddings is None else embeddings
    if given is None or (ids is not None and embeddings is not None):
        raise ValueError("Give either input_ids or inputs_embeds.")
    if given.dim() < 2 or given.shape[2:] != (() if embeddings is None else (width,)) or not given.is_cpu:
        expected = (
            "input_ids must be [batch, tokens]"
            if embeddings is None
            else f"inputs_embeds must be [batch, tokens, {width}]"
        )
        raise ValueError(f"{expected} on the CPU, not {list(given.shape)} on {given.device}.")
    if not given.numel():
        raise ValueError("The input has no tokens.")
    return given.shape[0], given.shape[1]

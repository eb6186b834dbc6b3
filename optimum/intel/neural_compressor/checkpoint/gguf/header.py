"""All that a GGUF file says beside its weights. It takes no weights to find that a model can't be written."""

from typing import Any

import gguf

from .families import describe_blocks, family_of
from .rotary import describe_rotary
from .sampling import describe_sampling
from .vocabulary import describe_tokenizer


class Header:
    def __init__(self, config: Any, tokenizer: Any, generation: Any) -> None:
        """Without a `tokenizer`, llama.cpp must be given token ids. `generation` is a GenerationConfig."""
        self.family, self.config = family_of(config), config.get_text_config()
        self.writer = gguf.GGUFWriter(None, self.family.name)
        self.writer.add_type(gguf.GGUFType.MODEL)
        self.notes = describe_blocks(self.writer, self.family, self.config)
        self.rotary_divisors = describe_rotary(self.writer, self.family, self.config)
        self.notes += describe_sampling(self.writer, generation)
        if tokenizer is None:
            self.writer.add_tokenizer_model("none")
        else:
            ends = generation.eos_token_id
            stop_ids = [ends] if isinstance(ends, int) else list(ends or ())
            self.notes += describe_tokenizer(self.writer, tokenizer, self.config.vocab_size, stop_ids)
        if self.config is not config:
            self.notes.append("Only the language model is written, so the file takes no images.")

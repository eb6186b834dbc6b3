"""All that a GGUF file says beside its weights. It takes no weights to find that a model can't be written."""

from typing import Any

import gguf

from .families import describe_blocks, family_of
from .rotary import describe_rotary
from .vocabulary import describe_tokenizer


class Header:
    def __init__(self, config: Any, tokenizer: Any, stop_ids: list[int]) -> None:
        """Without a `tokenizer`, llama.cpp must be given token ids."""
        self.family, self.config = family_of(config), config.get_text_config()
        self.writer = gguf.GGUFWriter(None, self.family.name)
        self.writer.add_type(gguf.GGUFType.MODEL)
        self.notes = describe_blocks(self.writer, self.family, self.config)
        self.rotary_divisors = describe_rotary(self.writer, self.family, self.config)
        if tokenizer is None:
            self.writer.add_tokenizer_model("none")
        else:
            self.notes += describe_tokenizer(self.writer, tokenizer, self.config.vocab_size, stop_ids)
        if self.config is not config:
            self.notes.append("Only the language model is written, so the file takes no images.")

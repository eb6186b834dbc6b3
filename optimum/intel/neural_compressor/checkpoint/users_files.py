"""Tokenizer, processor and pooling files are copies of the source's. One that the user saved in the output wins."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.utils import GENERATION_CONFIG_NAME

from ..notices import logger
from .checksums import checksum_of
from .ownership import checksums_in, names_in, our_facts, our_files, read_object

TOKENIZER_CONFIG, VOCABULARY_FILE = "tokenizer_config.json", "tokenizer.json"
# Together they are one tokenizer, so two tokenizers' files are never mixed.
TOKENIZER_FILES = (
    *(TOKENIZER_CONFIG, VOCABULARY_FILE, "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece.bpe.model"),
)
TOKENIZER_KEY = "tokenizer_checksum"


class Output:
    """The folder `target` as it is before the files of `staged` go there."""

    def __init__(self, target: Path, staged: Path, copies: Collection[str]) -> None:
        self.target, self.staged, self.copies = target, staged, set(copies)
        self.facts = our_facts(target)
        self.ours = our_files(target)
        self.earlier_sums = checksums_in(self.facts)
        # Of the model's own tokenizer, whichever is kept. It tells the next save whether that is of another model.
        self.tokenizer_checksum = checksum_of(path) if (path := staged / VOCABULARY_FILE).exists() else None

    def give_way(self) -> set[str]:
        """Removes the copies for which the user has files of their own. Returns the names of those."""
        self._release_earlier_tokenizer()
        users = dropped = self._saved_or_edited()
        is_asked_for = (self.staged / TOKENIZER_CONFIG).exists() and TOKENIZER_CONFIG not in self.copies
        if self._has_users_tokenizer() and not is_asked_for:
            users = users | {name for name in TOKENIZER_FILES if (self.target / name).is_file()}
            dropped = dropped | self.copies.intersection(TOKENIZER_FILES)
        if differing := sorted(
            name for name in dropped & users if checksum_of(self.target / name) != checksum_of(self.staged / name)
        ):
            logger.warning(
                "optimum-inc: %s keeps your %s, in place of the model's own.", self.target, ", ".join(differing)
            )
        for name in dropped:
            (self.staged / name).unlink()
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.staged / parent).rmdir()
        return users

    def replaceable(self) -> set[str]:
        """The files of our last save that are still ours."""
        return {name for name, is_same in self.ours.items() if is_same}

    def _saved_or_edited(self) -> set[str]:
        # Without checksums, a subfolder is listed, and not what was written in it.
        unknown = [] if self.earlier_sums else names_in(self.facts.get("files"))
        present = [name for name in self.copies if (self.target / name).is_file()]
        users = {name for name in present if not self.ours.get(name) and name.partition("/")[0] not in unknown}
        name = GENERATION_CONFIG_NAME
        if name in users & self.ours.keys() and checksum_of(self.staged / name) != self.earlier_sums.get(name):
            users.remove(name)  # The model's own settings have changed since, too.
        return users

    def _has_users_tokenizer(self) -> bool:
        return (self.target / TOKENIZER_CONFIG).is_file() and TOKENIZER_CONFIG not in self.ours

    def _release_earlier_tokenizer(self) -> None:
        """Whoever edited or saved it, the tokenizer of the model that is replaced must not stay with another one."""
        earlier = self.facts.get(TOKENIZER_KEY)
        if VOCABULARY_FILE not in self.copies or earlier in (None, self.tokenizer_checksum):
            return
        if _vocabulary(self.target) in (None, _vocabulary(self.staged)):
            return
        if self._has_users_tokenizer():
            raise FileExistsError(
                f"{self.target} holds a tokenizer that you saved, whose vocabulary is not this model's: "
                "move it away, or give another folder."
            )
        self.ours |= dict.fromkeys(self.ours.keys() & TOKENIZER_FILES, True)


def _vocabulary(folder: Path) -> Any:
    """Without the tokens that were added to it."""
    model = read_object(folder / VOCABULARY_FILE).get("model")
    return model.get("vocab") if isinstance(model, dict) else None

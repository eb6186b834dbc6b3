"""Uploading a saved folder to the Hub, in one commit."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError

from .card import CARD_FILE, has_users_text, read_card, read_facts, render_card
from .manifest import FACTS_FILE
from .ownership import ADAPTER_CONFIG, names_in, read_object, refuse_adapter, superseded


@dataclass
class Upload:
    """The options of Transformers' `push_to_hub`."""

    repo_id: str
    commit_message: str | None = None
    commit_description: str | None = None
    private: bool | None = None
    token: bool | str | None = None
    revision: str | None = None
    create_pr: bool | None = False
    tags: str | list[str] | None = None

    def __repr__(self) -> str:
        return f"Upload({self.repo_id!r})"  # Without the token.

    @classmethod
    def take(cls, options: dict[str, Any], repo_id: str) -> "Upload":
        """Removes its own from `options`."""
        given = {field.name: options.pop(field.name) for field in fields(cls) if field.name in options}
        return cls(given.pop("repo_id", None) or repo_id, **given)

    def push(self, save: Callable[[Path], None], folder: str | os.PathLike[str] | None = None) -> Any:
        """Uploads what `save` writes to `folder`, or to a temporary one. The folder's other files stay local."""
        api = HfApi(token=self.token)
        repo_id = api.create_repo(self.repo_id, private=self.private, exist_ok=True).repo_id
        with tempfile.TemporaryDirectory(prefix="optimum-inc-") as scratch:
            saved = Path(folder or Path(scratch, "saved")).expanduser()
            save(saved)
            self._make_branch(api, repo_id)
            present = api.list_repo_files(repo_id, revision=self.revision)
            refuse_adapter(repo_id, ADAPTER_CONFIG in present)

            def download(name: str) -> Path:
                return Path(api.hf_hub_download(repo_id, name, revision=self.revision, cache_dir=scratch))

            earlier = download(CARD_FILE).read_bytes() if CARD_FILE in present else b""
            tags = [self.tags] if isinstance(self.tags, str) else self.tags or ()
            card = render_card(saved, repo_id, earlier if has_users_text(earlier) else read_card(saved), tags)
            files = _saved_files(saved)
            facts = read_object(download(FACTS_FILE)) if FACTS_FILE in present else {}
            listed = {*names_in(facts.get("files")), *names_in(facts.get("checksums"))}.intersection(present)
            stale = sorted(superseded(files, present, lambda name: read_object(download(name))) | listed - {*files})
            operations: list[Any] = [CommitOperationAdd(name, path) for name, path in files.items()]
            return api.create_commit(
                repo_id,
                [*operations, CommitOperationAdd(CARD_FILE, card), *map(CommitOperationDelete, stale)],
                commit_message=self.commit_message or "Upload model",
                commit_description=self.commit_description,
                revision=self.revision,
                create_pr=self.create_pr,
            )

    def _make_branch(self, api: HfApi, repo_id: str) -> None:
        if self.revision and not self.revision.startswith("refs/pr"):
            try:
                api.create_branch(repo_id, branch=self.revision, exist_ok=True)
            except HfHubHTTPError as error:  # A pull request needs no right to write.
                if not (self.create_pr and error.response.status_code == 403):
                    raise


def _saved_files(folder: Path) -> dict[str, Path]:
    facts = read_facts(folder)
    return {name: folder / name for name in (FACTS_FILE, *facts["checksums"], *facts.get("users_files", ()))}

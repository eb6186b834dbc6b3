"""The trainer's checkpoints: Transformers' own, with the techniques' state, and whole or not there at all."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from transformers import CONFIG_NAME, PreTrainedModel, Trainer
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from ..atomic import PREFIX, put_in_place, staged_folder
from ..checkpoint.manifest import FACTS_FILE
from ..checkpoint.ownership import ADAPTER_CONFIG, our_facts, refuse_adapter, superseded_in
from ..integrations.saving import is_quantized_by_us
from .compression import Compression

STAGING = f"{PREFIX}checkpoint"


@contextmanager
def _saving_own_names(model: Any) -> Iterator[None]:
    """Transformers saves some weights in an older form, such as unfused experts, and then skips them on resuming."""
    with ExitStack() as stack:
        if isinstance(model, PreTrainedModel) and "save_pretrained" not in vars(model):  # A quantized one has its own.
            model.save_pretrained = partial(model.save_pretrained, save_original_format=False)
            stack.callback(delattr, model, "save_pretrained")
        yield


class CheckpointingTrainer(Trainer):
    compression: Compression
    _staging: Path | None = None

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run_folder, name = Path(self._get_output_dir(trial)), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        staged, should_save = run_folder / STAGING / name, self.args.should_save
        if should_save:
            shutil.rmtree(staged.parent, ignore_errors=True)  # What a killed run left.
            staged.mkdir(parents=True)
        self.accelerator.wait_for_everyone()
        self._staging = staged.parent
        try:
            with _saving_own_names(self.accelerator.unwrap_model(self.model, keep_torch_compile=False)):
                super()._save_checkpoint(model, trial)
        finally:
            self._staging = None
        self.compression.save_state(staged, should_save)
        if self.state.best_model_checkpoint == str(staged):
            self.state.best_model_checkpoint = str(run_folder / name)
        self.accelerator.wait_for_everyone()
        if should_save:
            self.state.save_to_json(str(staged / TRAINER_STATE_NAME))
            (staged / TRAINING_ARGS_NAME).unlink(missing_ok=True)  # A pickle, which resuming does not read.
            (staged / "training_args.json").write_text(self.args.to_json_string(), encoding="utf-8")
            put_in_place(staged, run_folder / name, superseded_in(run_folder / name, staged))
            shutil.rmtree(staged.parent)
            rotate_checkpoints(
                output_dir=str(run_folder),
                save_total_limit=self.args.save_total_limit,
                best_model_checkpoint=self.state.best_model_checkpoint,
                use_mtime=True,
            )
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(run_folder / name))

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Trainer's own writes a float model over the earlier one."""
        if self._staging or is_quantized_by_us(self.model):
            return super()._save(output_dir, state_dict)
        with staged_folder(target := Path(output_dir or self.args.output_dir).resolve()) as staged:
            super()._save(str(staged), state_dict)
            stale = superseded_in(target, staged)
            if (staged / CONFIG_NAME).exists():  # A whole model, and no adapter.
                refuse_adapter(target, (target / ADAPTER_CONFIG).exists())
                stale |= {FACTS_FILE} if our_facts(target) else set()  # It tells of the model that is replaced.
            put_in_place(staged, target, stale)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging or super()._get_output_dir(trial))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._staging is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        self.compression.load_state(Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self.compression.load_state(Path(self.state.best_model_checkpoint))

    def _determine_best_metric(self, metrics: dict[str, float], trial: Any) -> bool:
        # A model that is not yet pruned would always win.
        is_settled = all(technique.is_settled() for technique in self.compression.techniques)
        return is_settled and super()._determine_best_metric(metrics, trial)

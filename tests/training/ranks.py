"""Run by torchrun: each process trains the same cases, and saves what it ends with."""

import gc
import os
import sys
from itertools import product
from pathlib import Path

from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from safetensors.torch import save_file

from optimum.intel.neural_compressor import (
    DistillationConfig,
    INCTrainer,
    QuantizationAwareTrainingConfig,
    WeightPruningConfig,
)
from optimum.intel.neural_compressor import IntermediateLayersKnowledgeDistillationLossConfig as OnLayers
from optimum.intel.neural_compressor.training.ranks import is_sharded, whole
from tests.training.runs import classifier, make_trainer, teacher_like


def configs_of(case):
    schedule = {"target_sparsity": 0.5, "op_names": ["encoder"], "end_step": 3}
    if case == "logits":
        lasso = {"reg_type": "group_lasso", "parameters": {"reg_coeff": 0.01}}
        entries = [{"pattern": "mha"}, {"op_names": ["intermediate"]} | lasso]
        return WeightPruningConfig(entries, **schedule), DistillationConfig(teacher_like(classifier())), None
    if case == "layers":
        pruning = WeightPruningConfig(pruning_type="sparse_gpt", pruning_scope="local", **schedule | {"end_step": 0})
        return pruning, DistillationConfig(classifier(hidden_size=96), OnLayers(["bert.pooler"])), None
    return WeightPruningConfig(**schedule), None, QuantizationAwareTrainingConfig()


CASES = ["logits", "layers", "int8"]


def train(case, folder, checkpoint=None, trainer_class=INCTrainer, **args):
    args |= {"optim": "sgd", "learning_rate": 0.05, "save_strategy": "steps", "save_steps": 2}
    args["per_device_train_batch_size"] = 8 // int(os.environ.get("WORLD_SIZE", 1))
    configs = dict(zip(["pruning_config", "distillation_config", "quantization_config"], configs_of(case), strict=True))
    trainer = make_trainer(folder, args=args, trainer_class=trainer_class, **configs)
    trainer.train(checkpoint)
    trainer.save_model()
    assert is_sharded(trainer.model.classifier.weight) == (trainer_class is not INCTrainer)
    return {name: whole(tensor).contiguous() for name, tensor in trainer.model.state_dict().items()}


class ShardingTrainer(INCTrainer):
    """Accelerate turns FSDP on only for accelerators, though it runs on CPUs too."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        state, self.is_fsdp_enabled = self.accelerator.state, True
        state.distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=["BertLayer"],
            cpu_ram_efficient_loading=False,
        )


if __name__ == "__main__":
    gc.freeze()  # Or each `train()` walks all that is imported.
    for (way, trainer_class), case in product({"ddp": INCTrainer, "fsdp": ShardingTrainer}.items(), CASES):
        folder = Path(sys.argv[1], way, case)
        for run, checkpoint in {"whole": None, "resumed": str(folder / "checkpoint-2")}.items():
            state = train(case, folder, checkpoint, trainer_class, ddp_backend="gloo")
            save_file(state, folder / f"{run}{os.environ['RANK']}.safetensors")

import json
import re
from pathlib import Path

import datasets
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from optimum.intel.neural_compressor.configuration.workflow import Workflow
from optimum.intel.neural_compressor.weight import Rounding
from tests.tiny import tiny_model, tiny_tokenizer

RECIPES = Path(__file__).parents[2] / "examples" / "recipes"
ROWS = [(f"{word} film, take {number}", label) for number in range(4) for word, label in (("a dull", 0), ("a fine", 1))]
RECIPE = "train_file: a.tsv\nvalidation_file: a.tsv\noutput_dir: out\npad_to_max_length: no\n"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A classifier, and an encoder with no head and with half of its weights pruned."""
    root = tmp_path_factory.mktemp("classifiers")
    model = tiny_model("bert", AutoModelForSequenceClassification, num_hidden_layers=1, id2label={0: "BAD", 1: "GOOD"})
    model.save_pretrained(root / "trained")
    for weight in model.bert.encoder.parameters():
        weight.data[..., ::2] *= weight.dim() == 1
    model.bert.save_pretrained(root / "sparse")
    for name in ("trained", "sparse"):
        tiny_tokenizer().save_pretrained(root / name)
    return root


@pytest.fixture
def train(inc, folders):
    def run(*settings, recipe="recipe.yaml"):
        return inc("train", recipe, f"model_name_or_path={folders / 'trained'}", *settings)

    Path("a.tsv").write_text("".join(f"{text}\t{label}\n" for text, label in ROWS))
    Path("recipe.yaml").write_text(RECIPE)
    return run


def table(result):
    assert not result.code, result.code
    rows = re.findall(r"^(Teacher|Before|After) +(.*)$", result.out, re.MULTILINE)
    return {name: [float(cell.replace(",", "")) for cell in cells.split()] for name, cells in rows}


def saved():
    return AutoModelForSequenceClassification.from_pretrained("out")


def first_matrix():
    return saved().bert.encoder.layer[0].intermediate.dense.weight.matrices[0]


@pytest.mark.parametrize("name", ["qat", "distillation_with_qat", "sat"])
def test_the_shipped_recipes_run(train, folders, name):
    settings = ["train_file=a.tsv", "validation_file=a.tsv", "output_dir=out", "max_steps=2"]
    teacher = [f"teacher_model_name_or_path={folders / 'trained'}", f"model_name_or_path={folders / 'sparse'}"]
    rows = table(train(*settings, *(teacher if name != "qat" else ()), recipe=RECIPES / f"{name}.yaml"))
    assert list(rows) == ["Teacher", "Before", "After"][name == "qat" :] and len(rows["After"]) == 3
    assert rows["After"][1] < rows["Before"][1]
    assert first_matrix().rounding == Rounding.STATIC and saved().config.id2label == {0: "BAD", 1: "GOOD"}
    assert name != "sat" or not first_matrix().dequantize()[:, ::2].any()
    assert bool(json.loads(Path("out/inc_config.json").read_text())["distillation"]) == (name != "qat")


def test_a_recipe_learns_prunes_predicts_and_is_measured_again(train):
    settings = ["max_steps=24", "learning_rate=1e-2", "do_predict=true", "test_file=a.tsv", "max_predict_samples=2"]
    settings += ["pruning=true", "target_sparsity_ratio=0.5", "labels=[1, 0]", "max_seq_length=4"]
    settings += ["quantization=true", "quantization_approach=qat", "bits=4", "metric_name=eval_f1"]
    result = train(*settings, "benchmark=true")
    assert "F1" in result.out and table(result)["After"][0] == 1 and len(table(result)["After"]) == 4
    assert Path("out/predictions.txt").read_text() == "GOOD\nBAD\n"
    assert first_matrix().scheme.bits == 4 and first_matrix().dequantize().eq(0).float().mean() > 0.45
    assert "is not empty" in train(*settings).error
    assert table(train(*settings, "int8=true", "accuracy_only=true"))["After"] == table(result)["After"][:2]
    assert "perf_tol: -2 allows" in train(*settings, "int8=true", "perf_tol=-2", "tolerance_mode=absolute").error


@pytest.mark.parametrize(
    ("settings", "rounding"),
    [([], Rounding.STATIC), (["quantization_approach=PostTrainingDynamic", "train_file="], Rounding.TOKEN)],
)
def test_a_recipe_can_quantize_without_training(train, settings, rounding):
    table(train("quantization=true", *settings))
    assert first_matrix().rounding == rounding and not list(Path("out").glob("checkpoint-*"))


def test_the_columns_are_printed_and_each_line_of_a_test_file_is_predicted(train, notices):
    Path("b.csv").write_text("id,Kritik,label,label_text\n" + "".join(f'7,"{t}",{n},so {n}\n' for t, n in ROWS))
    Path("c.csv").write_text("terrible\nwell worth a second look\n")
    Path("d.csv").write_text("Kritik\nwell worth a second look\n")
    settings = ["train_file=b.csv", "max_steps=1", "do_predict=true", "accuracy_only=true", "max_seq_length=9"]
    assert train(*settings, "test_file=c.csv").out.splitlines()[:3] == [
        "Train: 8 examples of b.csv: text from 'Kritik', label from 'label'; not used: 'id', 'label_text'.",
        "Validation: 8 examples of a.tsv: no header, text from '1', label from '2'.",
        "Test: 2 examples of c.csv: no header, text from '1'.",
    ]
    assert len(Path("out/predictions.txt").read_text().splitlines()) == 2
    assert "optimum-inc: 8 of the 8 examples of b.csv are cut to 9 tokens." in notices()
    table(train(*settings, "test_file=d.csv", "overwrite_output_dir=true"))
    assert len(Path("out/predictions.txt").read_text().splitlines()) == 1


def test_a_stopped_recipe_resumes(train):
    settings = ["quantization=true", "quantization_approach=qat", "max_steps=2", "save_steps=1", "accuracy_only=true"]
    table(train(*settings))
    unbroken = saved().classifier.weight.clone()
    Path("out/checkpoint-2").rename("lost")
    table(train(*settings, "resume_from_checkpoint=true"))
    assert torch.equal(saved().classifier.weight, unbroken)


def test_a_dataset_with_named_labels_and_pairs_of_texts(train, folders, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    rows = [{"idx": 7, "premise": text, "hypothesis": "so", "label": index % 3} for index, (text, _) in enumerate(ROWS)]
    data = datasets.Dataset.from_list(rows).cast_column("label", datasets.ClassLabel(names=["yes", "maybe", "no"]))
    for split in ("train", "validation"):
        data.to_parquet(f"data/{split}.parquet")
    source = ["train_file=", "validation_file=", "dataset_name=data", f"cache_dir={tmp_path / 'cache'}"]
    table(train(*source, f"model_name_or_path={folders / 'sparse'}", "max_steps=1"))
    assert saved().config.id2label == {0: "yes", 1: "maybe", 2: "no"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["quantisation=true"], "no key 'quantisation': the nearest is 'quantization'"),
        (["evaluation_strategy=no"], "the nearest is 'eval_strategy'"),
        (["learning_rate=fast"], "learning_rate: 'fast' must be a number"),
        (["quantization=maybe"], "must be true or false"),
        (["max_steps"], "is not KEY=VALUE"),
        (["output_dir="], "needs output_dir"),
        (["train_file="], "needs train_file, task_name or dataset_name"),
        (["train_file=b.csv"], "Can't read b.csv: No such file"),
        (["target_sparsity_ratio=0.5"], "target_sparsity_ratio would have no effect without pruning: true"),
        (["pruning=true"], "needs target_sparsity_ratio"),
        (["pruning=true", "pruning_approach=GroupLasso"], "pruning_approach: GroupLasso is not supported"),
        (["pruning=true", "target_sparsity_ratio=0.5", "pruning_end_step=99"], "would not be reached"),
        (["quantization=true", "bits=4"], "bits would have no effect"),
        (["quantization=true", "learning_rate=0.1"], "learning_rate would have no effect without do_train"),
        (["distillation=true"], "needs teacher_model_name_or_path"),
        (["is_relative=true", "tolerance_mode=absolute"], "contradicts"),
        (["use_fast_tokenizer=false"], "use_fast_tokenizer"),
        (["metric_name=eval_pearson"], "use one of eval_accuracy"),
        (["max_seq_length=500"], "more than the model's 128"),
        (["int8=true"], "run without it first"),
        (["resume_from_checkpoint=true"], "there is no checkpoint"),
    ],
)
def test_a_bad_recipe_is_refused_before_training(train, settings, message):
    assert message in train(*settings).error
    assert not list(Path().glob("out/*"))


def test_a_teacher_must_be_trained_and_is_never_overwritten(train, folders):
    teacher = ["distillation=true", f"teacher_model_name_or_path={folders / 'sparse'}"]
    assert "is not a trained classifier" in train(*teacher).error
    assert "would be lost" in train(*teacher, f"output_dir={folders / 'sparse'}", "overwrite_output_dir=true").error


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "key: value"),
        ("a: [", "is not YAML"),
        ("seed: 1\nseed: 2", "duplicate key in line 2 (seed: 2)"),
        ("a: !!python/name:os.getcwd", "is not YAML"),
    ],
)
def test_a_bad_file_is_refused(train, content, message):
    Path("recipe.yaml").write_text(content)
    assert message in train().error


def test_a_recipe_as_the_old_workflow_wrote_it_is_read(tmp_path):
    keys = "task_name: sst2\ndo_train: true\ndo_eval: true\noverwrite_output_dir: true\noutput_dir: a\nperf_tol: 0.03\n"
    keys += "model_name_or_path: b\nsat: true\norchestrate_optimizations: true\nteacher_model_name_or_path: c\n"
    keys += "quantization_approach: QuantizationAwareTraining\nlearning_rate: 12e-6\nsave_strategy: no\nint8: false\n"
    (tmp_path / "sat.yaml").write_text(keys, encoding="utf-16")
    workflow = Workflow.read(tmp_path / "sat.yaml")
    assert workflow.arguments == {"learning_rate": 1.2e-5, "save_strategy": "no"}
    assert workflow.distillation and workflow.quantization_config().approach == "quant_aware_training"
    assert workflow.pruning_config(10).weight_compression.pruning_type == "pattern_lock"


def test_a_revision_is_that_of_the_model_and_its_tokenizer(train, folders, hub):
    hub.files["org/model", "v2"] = {path.name: path.read_bytes() for path in (folders / "trained").iterdir()}
    assert table(train("model_name_or_path=org/model", "quantization=true", "--revision", "v2"))["After"]
    assert Path("out/tokenizer.json").exists()

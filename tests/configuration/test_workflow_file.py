import pytest

from optimum.intel.neural_compressor.configuration.workflow import Workflow

BASE = "model_name_or_path: a\ntask_name: sst2\n"


@pytest.fixture(params=["file", "setting"])
def given(request, tmp_path):
    def read(key, text):
        lines = {"output_dir": "out"} | ({key: text} if request.param == "file" else {})
        (tmp_path / "a.yaml").write_text(BASE + "".join(f"{name}: {value}\n" for name, value in lines.items()))
        return Workflow.read(tmp_path / "a.yaml", [f"{key}={text}"] * (request.param == "setting")).given[key]

    return read


@pytest.mark.parametrize("text", ["2025_01_15", "2025-01-15", "007", "1.10", "1e5", "12:30", "0x1f", "no", "true"])
def test_text_stays_as_it_was_written(given, text):
    assert given("output_dir", text) == text


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("labels", "[no, yes]", ["no", "yes"]),
        ("labels", "[01, 1.50, True, null]", ["01", "1.50", "True", "null"]),
        ("text_columns", "2", ["2"]),
        ("save_strategy", "no", "no"),
        ("report_to", "none", "none"),
        ("output_dir", "'a: b'", "a: b"),
        ("learning_rate", "2e-5", 2e-5),
        ("seed", "010", 10),
        ("max_steps", "10_000", 10_000),
        ("pad_to_max_length", "no", False),
        ("resume_from_checkpoint", "yes", True),
        ("lr_scheduler_kwargs", "{min_lr: 1e-6}", {"min_lr": 1e-6}),
    ],
)
def test_a_value_has_the_type_of_its_key(given, key, text, expected):
    assert repr(given(key, text)) == repr(expected)


@pytest.mark.parametrize(
    ("key", "text"), [("max_steps", "1:30"), ("labels", "[[a], b]"), ("loss_weights", "[a, b]"), ("seed", ".inf")]
)
def test_a_value_of_another_type_is_refused(given, key, text):
    with pytest.raises(ValueError, match=f"^{key}: .* must be"):
        given(key, text)


@pytest.mark.parametrize("text", ["run #2", "try: 2", "*best", "@home"])
def test_a_setting_is_not_cut_at_the_signs_of_yaml(tmp_path, text):
    (tmp_path / "a.yaml").write_text(BASE)
    assert Workflow.read(tmp_path / "a.yaml", [f"output_dir={text}"]).output_dir == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_from_windows_is_read(tmp_path, encoding):
    content = f"# Ce modèle a été entraîné à partir des données de l\N{RIGHT SINGLE QUOTATION MARK}été.\n{BASE}"
    (tmp_path / "a.yaml").write_text(content + "output_dir: modèle réduit\n", encoding=encoding, newline="\r\n")
    assert Workflow.read(tmp_path / "a.yaml").output_dir == "modèle réduit"

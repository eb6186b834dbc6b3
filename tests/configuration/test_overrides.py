import json

import pytest

from optimum.intel.neural_compressor import INCWeightQuantizationConfig
from optimum.intel.neural_compressor.configuration.weight_spec import Override, matches


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        *((pattern, True) for pattern in ("up_proj", "layers.1", "model.layers.1.mlp.up_proj", "*", "*_proj")),
        *((pattern, True) for pattern in ("layers.*.mlp", "model.*.up_proj", "re:(up|down)_", r"re:^model\.")),
        *((pattern, False) for pattern in ("proj", "layers.11", "layers.1.ml", "*_pro", "up.proj", "re:^mlp")),
    ],
)
def test_a_pattern_is_whole_parts_a_glob_or_a_regular_expression(pattern, expected):
    assert matches(pattern, "model.layers.1.mlp.up_proj") == expected


def test_overrides_keep_their_order_through_json_with_sorted_keys():
    config = INCWeightQuantizationConfig(overrides={"mlp": 16, "down_proj": {"bits": 8, "group_size": 32, "sym": True}})
    loaded = INCWeightQuantizationConfig(**json.loads(json.dumps(config.to_dict(), sort_keys=True)))
    assert loaded.resolve().overrides == (Override("mlp", 16), Override("down_proj", 8, 32, True))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("mlp", "must map"),
        (["mlp"], "must map"),
        (8, "must map"),
        ({"": 8}, "no module name"),
        ({"re:(": 8}, "no regular expression"),
        ({"mlp": 7}, "bits=7"),
        ({"mlp": {}}, "changes nothing"),
        ({"mlp": {"bit": 8}}, "'bit' is unknown"),
        ({"mlp": {"group_size": 48}}, "group_size=48"),
        ({"mlp": {"sym": "no"}}, "sym='no'"),
        ({"mlp": {"bits": 16, "sym": True}}, "no effect"),
    ],
    ids=str,
)
def test_a_bad_override_is_refused_with_its_cause(overrides, cause):
    with pytest.raises(ValueError, match=f"^overrides.*{cause}"):
        INCWeightQuantizationConfig(overrides=overrides)

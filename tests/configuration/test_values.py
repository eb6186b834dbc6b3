import copy
import json
import math
import pickle

import numpy as np
import pytest

from optimum.intel import neural_compressor as inc

SCHEME = {"weight": {"bits": 8, "group_size": 64}}
COUNTS = [
    (inc.WeightPruningConfig, {"start_step": 2, "end_step": 8, "pruning_frequency": 3}),
    (inc.WeightPruningConfig, {"pruning_type": "sparse_gpt", "num_samples": 8, "pruning_configs": [{"end_step": 4}]}),
    (inc.RtnConfig, {"bits": 8, "group_size": -1, "embedding_bits": 4, "overrides": {"q": 4, "k": {"group_size": 64}}}),
    (inc.GPTQConfig, {"n_samples": 8, "seq_len": 16, "batch_size": 2, "blocksize": 64, "seed": 1}),
    (inc.AutoRoundConfig, {"iters": 5, "gradient_accumulate_steps": 2}),
    (inc.PostTrainingQuantConfig, {"calibration_sampling_size": [8], "tuning_criterion": {"max_trials": 3}}),
    (inc.PostTrainingQuantConfig, {"approach": "weight_only", "op_type_dict": {"Linear": SCHEME}}),
]


def with_numbers_as(kind, value):
    if isinstance(value, dict):
        return {name: with_numbers_as(kind, each) for name, each in value.items()}
    if isinstance(value, list):
        return [with_numbers_as(kind, each) for each in value]
    return kind(value) if isinstance(value, int) else value


@pytest.mark.parametrize("kind", [float, np.float64, np.int64])
@pytest.mark.parametrize(("config_class", "options"), COUNTS)
def test_a_whole_number_of_any_type_is_saved_as_an_integer(config_class, options, kind):
    given = config_class(**with_numbers_as(kind, options))
    assert json.dumps(given.to_dict()) == json.dumps(config_class(**options).to_dict())


def test_the_rounding_error_of_a_product_is_no_fraction():
    assert 1.1 * 100 > 110 and inc.WeightPruningConfig(end_step=1.1 * 100).plans()[0].end == 110


@pytest.mark.parametrize("value", [7.5, 8.001, -1.0, math.inf, math.nan, True, "8", None])
def test_what_is_no_count_is_refused_by_name(value):
    with pytest.raises(ValueError, match=r"^end_step=.* must be a whole number"):
        inc.WeightPruningConfig(end_step=value)


def test_the_arguments_of_pruning_are_attributes_that_take_effect_and_survive_copying():
    config = inc.WeightPruningConfig(end_step=2.0 * 4)
    assert config.end_step == config.weight_compression.end_step == 8
    config.end_step, config.weight_compression.pattern = 12.0, "1x1"
    for each in (config, copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert (repr(each.end_step), each.plans()[0].end, each.pattern) == ("12", 12, "1x1")
    assert not hasattr(config, "end_epoch")

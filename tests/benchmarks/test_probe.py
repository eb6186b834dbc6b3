from benchmarks.probe import hopeless


def test_a_setting_is_dropped_only_when_it_is_far_slower_than_the_best():
    assert hopeless({"fast": 1.0, "close": 2.5, "slow": 9.0}) == ["slow"]

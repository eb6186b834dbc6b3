from benchmarks.probe import hopeless
from benchmarks.runners.base import Timing


def test_a_setting_is_dropped_only_when_it_is_far_slower_in_both_phases():
    timings = {
        "fast": Timing(1.0, 1.0, 2),
        "close": Timing(1.5, 1.5, 2),
        "slow prompt": Timing(9.0, 0.9, 2),
        "slow": Timing(9.0, 3.0, 2),
    }
    assert hopeless(timings) == ["slow"]

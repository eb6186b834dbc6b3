import pytest

from benchmarks.options import parse


def test_a_calibration_text_makes_gptq_the_default():
    assert parse(["--model", "m"]).method == "rtn"
    assert parse(["--model", "m", "--calibration", __file__]).method == "gptq"
    assert parse(["--model", "m", "--calibration", __file__, "--method", "rtn"]).method == "rtn"


@pytest.mark.parametrize("flags", [["--new-tokens", "1"], ["--rounds", "0"], ["--text", "missing.txt"]])
def test_a_run_that_could_not_finish_is_refused_at_once(flags):
    with pytest.raises(SystemExit):
        parse(["--model", "m", *flags])

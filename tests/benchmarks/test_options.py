import pytest

from benchmarks.options import parse


def test_ours_is_quantized_as_in_the_readme_unless_flags_say_otherwise():
    options = parse(["--model", "m"])
    assert (options.method, options.calibration) == ("gptq", None)
    assert parse(["--model", "m", "--method", "rtn"]).method == "rtn"


@pytest.mark.parametrize("flags", [["--new-tokens", "1"], ["--rounds", "0"], ["--text", "missing.txt"]])
def test_a_run_that_could_not_finish_is_refused_at_once(flags):
    with pytest.raises(SystemExit):
        parse(["--model", "m", *flags])

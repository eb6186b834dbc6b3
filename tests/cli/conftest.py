import sys
from dataclasses import dataclass

import pytest
from transformers.utils import logging

from optimum.commands import optimum_cli
from optimum.intel.neural_compressor import INCModelForCausalLM, INCWeightQuantizationConfig


@dataclass
class Result:
    code: int | str | None
    out: str
    err: str

    @property
    def error(self):
        """The one line of a command that failed. Python prints the text given to `sys.exit`, and exits with 1."""
        assert isinstance(self.code, str) and self.code.startswith("error: ")
        assert "\n" not in self.code and "OPTIMUM_INC_DEBUG" not in self.code
        return self.code


@pytest.fixture
def inc(monkeypatch, capsys, tmp_path):
    """Runs `optimum-cli inc` in this process, in an empty working folder."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["optimum-cli", "inc", *map(str, arguments)])
        capsys.readouterr()
        try:
            code = optimum_cli.main()
        except SystemExit as stop:
            code = stop.code
        return Result(code, *capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPTIMUM_INC_DEBUG", raising=False)
    verbosity = logging.get_verbosity()
    yield run
    logging.set_verbosity(verbosity)


@pytest.fixture(scope="session")
def int4_folder(float_folder, tmp_path_factory):
    model = INCModelForCausalLM.from_pretrained(float_folder, quantization_config=INCWeightQuantizationConfig())
    model.save_pretrained(folder := tmp_path_factory.mktemp("int4"))
    return folder

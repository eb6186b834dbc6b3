"""The main job, for a package installed outside the checkout. One process does it all, since imports take the time.

python -m tests.install.job [--openvino]
"""

import io
import sys
import tempfile
from contextlib import redirect_stdout
from importlib import metadata
from pathlib import Path
from unittest.mock import patch

from tests.tiny import logits_of, relative_error, tiny_model, tiny_tokenizer


def optimum_cli(*arguments):
    [command] = metadata.distribution("optimum").entry_points.select(name="optimum-cli")
    with patch.object(sys, "argv", ["optimum-cli", *map(str, arguments)]), redirect_stdout(io.StringIO()) as output:
        command.load()()
    return output.getvalue()


def check_ours(folder, expected):
    from optimum.intel import INCModelForCausalLM
    from optimum.intel.neural_compressor.kernels import library

    assert library.PATH.is_relative_to(sys.prefix), f"{library.PATH} is not the installed package"
    assert library.load().isa != "scalar"
    assert library.load().openmp
    optimum_cli("inc", "quantize", "-m", folder / "float", "-o", folder / "int4", "--bits=4", "--num-samples=4")
    assert optimum_cli("inc", "generate", "-m", folder / "int4", "--prompt=Why?", "--max-new-tokens=8")
    assert 0 < relative_error(logits_of(INCModelForCausalLM.from_pretrained(folder / "int4")), expected) < 0.3


def check_openvino(folder, expected):
    from optimum.intel import OVModelForCausalLM

    options = ["--task=text-generation-with-past", "--weight-format=fp32", "--disable-convert-tokenizer"]
    optimum_cli("export", "openvino", "-m", folder / "float", *options, folder / "openvino")
    assert relative_error(logits_of(OVModelForCausalLM.from_pretrained(str(folder / "openvino"))), expected) < 0.05


def main():
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), tiny_model("llama")
        model.save_pretrained(folder / "float")
        tiny_tokenizer().save_pretrained(folder / "float")
        check_ours(folder, logits_of(model))
        if "--openvino" in sys.argv:
            check_openvino(folder, logits_of(model))


if __name__ == "__main__":
    main()

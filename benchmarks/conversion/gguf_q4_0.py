"""Runs llama.cpp's own quantizer, in its venv: `python -m benchmarks.conversion.gguf_q4_0 F16.gguf Q4_0.gguf`."""

import ctypes
import os
import sys

import llama_cpp


def main(source: str, target: str) -> None:
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    llama_cpp.llama_backend_init()
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)) != 0:
        sys.exit(f"llama.cpp could not quantize {source}.")


if __name__ == "__main__":
    main(*sys.argv[1:])

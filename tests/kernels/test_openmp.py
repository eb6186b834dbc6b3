import ctypes
import ctypes.util
import sys

import pytest
import torch

from optimum.intel.neural_compressor.kernels import library, openmp
from tests.isas import using_threads

LLVM_RUNTIME = ctypes.util.find_library("omp") or ctypes.util.find_library("iomp5")


def team_size(kernels, threads):
    """Each member reads a whole number of cache lines, so the sum of eleven tells how many shared them."""
    lines, total = torch.ones(11, 8, dtype=torch.int64), ctypes.c_uint64()
    kernels.c.inc_read_memory(lines.data_ptr(), lines.nbytes, 1, threads, ctypes.byref(total))
    return {11: 1, 10: 2, 9: 3}[total.value]


def test_the_kernels_run_on_the_threads_that_they_are_asked_for():
    assert [team_size(library.load(), threads) for threads in (1, 2, 3)] == [1, 2, 3]


@pytest.mark.skipif(not LLVM_RUNTIME, reason="needs LLVM's OpenMP runtime (Debian's libomp-dev)")
def test_so_they_do_on_the_kind_of_runtime_that_torch_has_on_windows():
    kernels, runtime = library.load(), openmp.functions_of(ctypes.CDLL(LLVM_RUNTIME), (openmp.LLVM,))
    kernels.c.inc_use_openmp(ctypes.byref(runtime))
    try:
        assert [team_size(kernels, threads) for threads in (1, 2, 3)] == [1, 2, 3]
    finally:
        kernels.c.inc_use_openmp(ctypes.byref(kernels.openmp))


@pytest.mark.skipif(sys.platform != "linux", reason="a look-up by name")
def test_the_runtime_is_the_one_that_torch_sets():
    class Place(ctypes.Structure):
        _fields_ = library.fields((ctypes.c_char_p, "file"), (ctypes.c_void_p, "base name address"))

    place = Place()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(library.load().openmp.GOMP_parallel), ctypes.byref(place))
    with using_threads(7):
        assert ctypes.CDLL(place.file.decode()).omp_get_max_threads() == 7

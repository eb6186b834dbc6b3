"""Finding the OpenMP runtime that torch uses, whose threads the kernels borrow."""

import ctypes
import sys

import torch

GNU = ("GOMP_parallel",)
LLVM = ("__kmpc_global_thread_num", "__kmpc_push_num_threads", "__kmpc_fork_call")  # Intel's has these too.
COMMON = ("omp_get_thread_num", "omp_get_num_threads")


class OpenMp(ctypes.Structure):
    """The structure in csrc/openmp.h."""

    _fields_ = [(name, ctypes.c_void_p) for name in COMMON + GNU + LLVM]


def functions_of(runtime: ctypes.CDLL, interfaces: tuple[tuple[str, ...], ...] = (GNU, LLVM)) -> OpenMp | None:
    for names in (COMMON + interface for interface in interfaces):
        if all(hasattr(runtime, name) for name in names):
            return OpenMp(**{name: ctypes.cast(runtime[name], ctypes.c_void_p) for name in names})
    return None


def torch_openmp() -> OpenMp | None:
    if sys.platform == "win32":
        handle_of = ctypes.WINFUNCTYPE(ctypes.c_void_p, ctypes.c_wchar_p)(("GetModuleHandleW", ctypes.windll.kernel32))
        handle = handle_of("libiomp5md.dll")
        return functions_of(ctypes.CDLL("libiomp5md.dll", handle=handle)) if handle else None
    # A look-up in torch's extension goes through all that it links to. On Linux, a preloaded runtime comes before that.
    preloaded = functions_of(ctypes.CDLL(None)) if sys.platform == "linux" else None
    return preloaded or functions_of(ctypes.CDLL(torch._C.__file__))

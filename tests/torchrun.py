"""Running a module of the tests as two processes on this machine."""

import os
import subprocess
import sys
from pathlib import Path


def run_two_ranks(module, folder):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*torchrun, "-m", module, folder]
    subprocess.run(command, cwd=Path(__file__).parent.parent, env=environment, check=True, timeout=600)

"""Virtual environments that borrow their heavy packages from others, so that a new one takes a second."""

import os
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path


def run(*command, cwd=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    def __init__(self, folder, lender=None):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.folder, self.bin = folder, folder / "bin"
        [self.site] = folder.glob("lib/python*/site-packages")
        self.borrowed = [lender.site, *lender.borrowed] if lender else [Path(sysconfig.get_path("purelib"))]
        (self.site / "borrowed.pth").write_text("".join(f"{site}\n" for site in self.borrowed))

    def pip(self, *arguments, **variables):
        return run(self.bin / "python", "-m", "pip", *arguments, cwd=self.folder, **variables)

    def distributions(self):
        """Its own, by name."""
        return {found.name: found for found in metadata.distributions(path=[str(self.site)])}

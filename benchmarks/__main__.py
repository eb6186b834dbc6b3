"""Lists what can be run."""

from benchmarks import BENCHMARKS
from benchmarks.harness.report import print_table

if __name__ == "__main__":
    print("Run one with `python -m benchmarks.NAME`. `--help` gives its flags. They need Linux.")
    print_table({"Name": name, "Measures": what} for name, what in BENCHMARKS.items())

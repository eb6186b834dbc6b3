"""The folders that a run works in."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...atomic import PREFIX, scratch_in
from ...configuration.weight_spec import Method, WeightSpec
from ...notices import logger
from ..ranks import Ranks
from .journal import ENTRY_FILES, SETTINGS_FILE


@contextlib.contextmanager
def resumable(spec: WeightSpec, output: str | os.PathLike[str], ranks: Ranks) -> Iterator[Path | None]:
    """Gives a long run that ends in `output` a work folder beside that, and removes it once the run has succeeded."""
    final = Path(output).expanduser().resolve()
    if spec.work_dir and spec.work_dir.resolve().is_relative_to(final):
        raise ValueError(f"work_dir must be outside {output}, which is to hold the model.")
    if not (spec.work_dir or spec.calibration or spec.layer_wise or spec.method != Method.RTN):
        yield None
        return
    folder = spec.work_dir or final.with_name(f"{final.name}.unfinished")
    with ranks.locking(folder):
        is_new = not folder.exists()
        try:
            yield folder
        except ValueError:  # The cure for bad input changes the settings, which this folder would then refuse.
            if is_new:
                _discard(folder)
            raise
        except KeyboardInterrupt:
            if folder.exists():
                logger.warning("optimum-inc: what is finished is kept in %s. Run the same again to go on.", folder)
            raise
        ranks.wait()
        _discard(folder)


def _discard(folder: Path) -> None:
    """Removes only what a journal wrote."""
    for path in [*folder.glob(f"{PREFIX}*"), *folder.glob(ENTRY_FILES), *folder.glob(SETTINGS_FILE)]:
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


def scratch_folder(work_dir: Path | None) -> tempfile.TemporaryDirectory[str]:
    """On the disk of `work_dir` if there is one: the system's temporary folder is often memory."""
    return scratch_in(work_dir and work_dir.resolve().parent)

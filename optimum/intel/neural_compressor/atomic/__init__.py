"""The one way in which files are written: aside first, under a lock, and then put in place in one step."""

from .lock import locked
from .room import PREFIX, check_room, scratch_in
from .switch import files_in
from .writer import put_in_place, recover, replacing_file, staged_folder

__all__ = [
    "PREFIX",
    "check_room",
    "files_in",
    "locked",
    "put_in_place",
    "recover",
    "replacing_file",
    "scratch_in",
    "staged_folder",
]

"""Folders that only this user can read."""

import os
from pathlib import Path


def private_folder(path: Path) -> Path:
    """Create `path` with mode 0700. Refuse it if another user of a shared /tmp got there first."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{path} must be a folder that this user owns, with mode 0700")
    return path

"""Atomic file replacement: a reader sees either the whole old file or the whole new one."""

import contextlib
import os
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

DRAFTS = ".jaxrig-*.tmp"
"""The glob pattern of the temporary files, which a killed process may leave behind."""


@contextlib.contextmanager
def replacing(path: Path, *, draft: Path | None = None, sync: bool = False) -> Iterator[IO[bytes]]:
    """Yield a temporary file, and rename it to `path` if the block raises no error.

    The new file keeps the old one's group and permissions. With `sync`, even a power cut leaves one
    of the two whole. `draft` names the temporary file, for one writer at a time.
    """
    draft = draft or path.with_name(DRAFTS.replace("*", uuid.uuid4().hex))
    earlier = path.stat() if path.exists() else None
    mode = 0o600 if earlier else 0o666  # nobody may open it before it has its permissions
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if earlier:
                _copy_permissions(earlier, draft)
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except ValueError as error:
        # A zip file that Ctrl-C stops in the middle of a member fails to close, and says only that.
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise
    finally:
        draft.unlink(missing_ok=True)


def _copy_permissions(earlier: os.stat_result, path: Path) -> None:
    mode = stat.S_IMODE(earlier.st_mode)
    if earlier.st_gid != path.stat().st_gid:
        try:
            os.chown(path, -1, earlier.st_gid)
        except PermissionError:  # never give one group's permissions to another group
            mode &= ~stat.S_IRWXG
    with contextlib.suppress(PermissionError):  # some file systems have no permissions
        path.chmod(mode)

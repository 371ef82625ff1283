"""Linux's control groups, through which containers and schedulers limit cores and memory."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def folders(controller: str, root: Path) -> Iterator[tuple[int, Path]]:
    """Yield the cgroup version and folder of this process's group and of each of its ancestors."""
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        version, mount = (1, controller) if controllers else (2, "")
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):
            yield version, root / "sys/fs/cgroup" / mount / level


def read_or_empty(path: Path) -> str:
    """Return the text of a system or scheduler file, or "" if it cannot be read."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""

"""The rules of other file systems, imposed on this one, and failures at any chosen change."""

import errno
import os
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")


class Killed(BaseException):
    pass


def files_in_use():
    """Those that this process has open or mapped. Only Linux tells."""
    found = set()
    with suppress(OSError):
        found |= {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text("utf-8").splitlines()}
        found |= {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
    return found


class Disk:
    """Like a mounted bucket, it has no links and no modes, and cannot rename a folder."""

    def __init__(self):
        self.folder = None
        sys.addaudithook(self.audit)  # It sees every change that Python makes, and cannot be removed.

    @contextmanager
    def mounted(self, folder, fails_at=0, kills=False, is_windows=False):
        """One change may fail: that one only, as on a full disk, or all from then on, as after a kill.

        Windows cannot remove or rename a file that is in use.
        """
        self.folder, self.count = str(folder), 0
        self.fails_at, self.kills, self.is_windows = fails_at, kills, is_windows
        try:
            yield
        finally:
            self.folder = None

    def audit(self, event, arguments):
        if not self.folder:
            return
        if event == "open" and arguments[2] & os.O_WRONLY:
            self.change(arguments[0], writes=True)
        elif event in ("os.link", "os.symlink", "os.chmod", *CHANGES):
            paths = [str(path) for path in arguments[:2] if str(path).startswith(self.folder)]
            if paths and (event not in CHANGES or (event == "os.rename" and Path(arguments[0]).is_dir())):
                raise OSError(errno.ENOTSUP, f"{event} is not supported here")
            if paths and self.is_windows and files_in_use() & set(paths):
                raise PermissionError(errno.EACCES, "The file is being used", paths[0])
            if event in CHANGES and not (event == "os.mkdir" and Path(arguments[0]).is_dir()):
                inside_rmtree = event in ("os.remove", "os.rmdir") and arguments[1] not in (-1, None)
                self.change(self.folder if inside_rmtree else arguments[0])

    def change(self, path, writes=False):
        if not self.folder or not str(path).startswith(self.folder):
            return
        self.count += 1
        if self.count == self.fails_at and writes:
            folder, self.folder = self.folder, None
            Path(path).write_bytes(b"half")
            self.folder = folder
        if self.count == self.fails_at or (self.kills and self.count > self.fails_at > 0):
            raise Killed if self.kills else OSError(errno.ENOSPC, "No space left on device")

    def native(self, save):
        """torch and safetensors write without Python."""

        def failing(content, path, *args, **kwargs):
            self.change(path, writes=True)
            return save(content, path, *args, **kwargs)

        return failing


DISK = Disk()

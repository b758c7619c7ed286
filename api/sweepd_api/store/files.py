"""Files that rows point to, named by the hash of their contents.

ab/abcd...                  code archives
sweeps/ID/code/abcd...      a hard link for each sweep that runs one, so that the last to go can remove it
sweeps/ID/NUMBER/abcd...    a trial's checkpoints and outputs, which only its holder writes
"""

import contextlib
import errno
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from sweepd.errors import NoRoom, Unavailable
from sweepd.hashing import digest_of
from sweepd.spec import ARCHIVE_ID
from sweepd.text import in_words

RESERVE_BYTES = 16 * 2**20  # left for the database, which is often on the same disk
STALE_DRAFT_SECONDS = 24 * 3600


class Draft:
    """A file that is being received. It gets a name only once it is whole and on the disk."""

    def __init__(self, file: IO[bytes]) -> None:
        self.path = Path(file.name)
        self.size = 0
        self._file = file
        self._hash = hashlib.sha256()

    @property
    def id(self) -> str:
        return self._hash.hexdigest()

    def write(self, chunk: bytes) -> None:
        self._hash.update(chunk)
        self._file.write(chunk)
        self._file.flush()
        self.size += len(chunk)

    def publish(self, path: Path) -> None:
        os.fsync(self._file.fileno())
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class FileStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextlib.contextmanager
    def draft(self, expected_size: int = 0) -> Iterator[Draft]:
        drafts = self.folder / "drafts"
        try:
            drafts.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(drafts).free < expected_size + RESERVE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with tempfile.TemporaryDirectory(dir=drafts) as scratch, Path(scratch, "draft").open("wb") as file:
                yield Draft(file)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                size = f" for {in_words(expected_size)}" if expected_size else ""
                raise NoRoom(
                    f"The server has no room{size} in {self.folder}; free some, as with `sweepd delete`."
                ) from error
            raise Unavailable(f"The server cannot write to {self.folder}: {error.strerror}.") from error

    def publish_code(self, draft: Draft) -> None:
        if not ((known := self.find(draft.id)) and digest_of(known) == draft.id):  # else its links stay whole
            draft.publish(self.code_path(draft.id))

    def find(self, code_id: str) -> Path | None:
        return _if_file(self.code_path(code_id)) if ARCHIVE_ID.fullmatch(code_id) else None

    def link_code(self, sweep_id: str, code_id: str) -> None:
        with contextlib.suppress(OSError):  # it is linked already; or cannot be, and then the archive stays for good
            (links := self.folder / "sweeps" / sweep_id / "code").mkdir(parents=True, exist_ok=True)
            (links / code_id).hardlink_to(self.code_path(code_id))

    def trial_path(self, sweep_id: str, number: int, file_id: str) -> Path:
        return self.folder / "sweeps" / sweep_id / str(number) / file_id

    def keep_only(self, sweep_id: str, number: int, file_ids: Collection[str]) -> None:
        with contextlib.suppress(FileNotFoundError):
            for path in self.trial_path(sweep_id, number, "").iterdir():
                if path.name not in file_ids:
                    path.unlink(missing_ok=True)

    def remove_sweep(self, sweep_id: str, *, code_in_use: Collection[str]) -> None:
        """The links also count the sweeps of any other database that uses this folder."""
        folder = self.folder / "sweeps" / sweep_id
        codes = [link.name for link in folder.glob("code/*")]
        shutil.rmtree(folder, ignore_errors=True)
        for code_id in codes:
            if code_id not in code_in_use and (path := self.find(code_id)) and path.stat().st_nlink == 1:
                path.unlink(missing_ok=True)

    def remove_stale_drafts(self) -> None:
        """Those of a server that was killed."""
        for draft in self.folder.glob("drafts/*/draft"):
            with contextlib.suppress(OSError):
                if time.time() - draft.stat().st_mtime > STALE_DRAFT_SECONDS:
                    shutil.rmtree(draft.parent)

    def code_path(self, code_id: str) -> Path:
        return self.folder / code_id[:2] / code_id


def _if_file(path: Path) -> Path | None:
    return path if path.is_file() else None

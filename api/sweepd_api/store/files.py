"""Files that rows point to, named by the hash of their contents."""

import hashlib
import os
import tempfile
from pathlib import Path

from sweepd.errors import Unavailable
from sweepd.spec import ARCHIVE_ID


class FileStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, content: bytes) -> str:
        file_id = hashlib.sha256(content).hexdigest()
        path = self._path(file_id)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                draft = Path(scratch, file_id)
                with draft.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
        except OSError as error:
            raise Unavailable(f"The server cannot write to {self._folder}: {error.strerror}.") from error
        return file_id

    def find(self, file_id: str) -> Path | None:
        return self._path(file_id) if ARCHIVE_ID.fullmatch(file_id) and self._path(file_id).is_file() else None

    def _path(self, file_id: str) -> Path:
        return self._folder / file_id[:2] / file_id

"""Copies a live SQLite database, and the files that its rows point to, into a folder that is a home of its own."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sweepd.errors import InputError, SweepdError
from sweepd.hashing import digest_of
from sweepd.settings import Settings
from sweepd_api.store import FileStore, Store

ROUNDS = 5


def back_up(settings: Settings, folder: Path) -> list[str]:
    """Returns what was missing or damaged in the original, and so is in the copy too."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder; name a new one.")
    with contextlib.closing(Store(settings.database, create=False)) as store:
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as scratch:
                draft = Path(scratch, "home")
                draft.mkdir(mode=0o700)
                flaws = _copy(store, FileStore(settings.files), draft)
                draft.replace(folder)
        except OSError as error:
            raise SweepdError(f"The backup to {folder} failed ({error.strerror}); choose a place with room.") from error
    return flaws


def _copy(store: Store, files: FileStore, home: Path) -> list[str]:
    """A file may be replaced between the snapshot and its copying. Then a newer snapshot needs few more files."""
    lacking: set[Path] = set()
    for _ in range(ROUNDS):
        store.snapshot(home / "sweepd.db")
        wanted = set(_files_of(home / "sweepd.db", files))
        before, lacking = lacking, {path for path in wanted if not _copy_file(path, _copy_of(path, files, home))}
        if lacking <= before:
            break
    for stale in {path for path in home.glob("files/**/*") if path.is_file()} - {
        _copy_of(each, files, home) for each in wanted
    }:
        stale.unlink()
    return [f"{path} is missing or damaged." for path in sorted(lacking)]


def _files_of(database: Path, files: FileStore) -> Iterator[Path]:
    with contextlib.closing(Store(str(database))) as snapshot, snapshot.read() as tx:
        yield from map(files.code_path, tx.sweeps.code_ids())
        for trial_id, sweep_id, number in tx.outputs.holders():
            yield from (files.trial_path(sweep_id, number, each) for each in tx.outputs.file_ids(trial_id))


def _copy_of(path: Path, files: FileStore, home: Path) -> Path:
    return home / "files" / path.relative_to(files.folder)


def _copy_file(source: Path, target: Path) -> bool:
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(source, target)
        if target.exists() and digest_of(target) != source.name:
            target.unlink()
    return target.exists()

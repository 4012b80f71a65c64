"""The `save-N` folders of a sharded checkpoint: which are amp's, and whether they are intact."""

from __future__ import annotations

import io
import pickletools
import re
import zipfile
from pathlib import Path
from typing import Any

_METADATA = ".metadata"  # torch writes it last
_CLAIM = ".amp"  # amp writes it first, with the folder's name in it
_MANIFEST = "amp.manifest"


def begin(directory: Path) -> Path:
    """Make the folder for the next save."""
    path = directory / f"save-{max(map(_number, _numbered(directory)), default=0) + 1}"
    path.mkdir(parents=True)
    (path / _CLAIM).write_text(path.name)
    return path


def delete_all_but(kept: Path) -> None:
    """Only the files that a save has written go, and only from where it wrote them."""
    for path in _numbered(kept.parent):
        if path == kept or path.is_symlink() or not _was_written_here(path):
            continue
        parts = [file for file in path.iterdir() if re.fullmatch(r"__\d+_\d+\.distcp", file.name)]
        for file in (*parts, path / f"{_METADATA}.tmp", path / _METADATA, path / _CLAIM):
            file.unlink(missing_ok=True)
        if not any(path.iterdir()):
            path.rmdir()


def latest(directory: Path) -> Path:
    finished = [path for path in _numbered(directory) if (path / _METADATA).is_file()]
    if not finished:
        raise FileNotFoundError(
            f"{directory} holds no finished checkpoint. Pass the directory that "
            "amp.save_sharded was given; every rank must see the same files there."
        )
    for path in reversed(finished):
        if not _is_foreign(path):
            return path
    raise ValueError(f"{finished[-1]} was not written by amp.save_sharded.")


def checked_metadata(path: Path, rank: int, ranks: int) -> Any:
    """Raise if the save is damaged. Each of the `ranks` looks at a part of it."""
    import torch.distributed.checkpoint as dcp

    file = path / _METADATA
    try:
        metadata = dcp.FileSystemReader(path).read_metadata()
        if _MANIFEST not in metadata.state_dict_metadata:
            raise KeyError(_MANIFEST)
        for place in list(metadata.storage_data.values())[rank::ranks]:
            _check_tensor(file := path / place.relative_path, place.offset, place.length)
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(
            f"{file} is missing, cut short or damaged ({type(error).__name__}: {error}). Restore "
            "it from a copy, or resume from another checkpoint; nothing was loaded."
        ) from error
    return metadata


def _check_tensor(file: Path, offset: int, length: int) -> None:
    """Each is a zip archive with checksums, which torch writes and does not read."""
    with file.open("rb") as stream:
        stream.seek(offset)
        data = stream.read(length)
    if len(data) < length:
        raise EOFError(f"it has {file.stat().st_size} bytes, and needs {offset + length} or more")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for entry in archive.infolist():
            if entry.CRC:  # torch can be told to leave them out
                archive.read(entry)


def _numbered(directory: Path) -> list[Path]:
    paths = (path for path in directory.glob("save-*") if re.fullmatch(r"save-[0-9]+", path.name))
    return sorted(paths, key=_number)


def _number(path: Path) -> int:
    return int(path.name.removeprefix("save-"))


def _was_written_here(path: Path) -> bool:
    """A copy that the user keeps under another number is theirs."""
    if (path / _CLAIM).is_file():
        return (path / _CLAIM).read_bytes() == path.name.encode()
    # The first release left no claim, but torch notes the path that it was given.
    words = _words_in(path / _METADATA) or set()
    return _MANIFEST in words and any(Path(word).name == path.name for word in words)


def _is_foreign(path: Path) -> bool:
    """One that cannot be read may be a damaged save, which must not be passed over in silence."""
    words = None if (path / _CLAIM).is_file() else _words_in(path / _METADATA)
    return words is not None and _MANIFEST not in words


def _words_in(file: Path) -> set[str] | None:
    """The strings of a pickle, without running it. None if the file is no whole pickle."""
    try:
        return {word for _, word, _ in pickletools.genops(file.read_bytes()) if type(word) is str}
    except (OSError, ValueError):
        return None

"""Compiled steps on disk, shared by the user's processes."""

import contextlib
import json
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import platformdirs

_MAX_CACHE_BYTES = 1 << 30
#: Lists the checksum of each file of an entry, because loading a truncated library ends the process.
_MANIFEST = "manifest.json"
_PARTIAL_PREFIX = "building-"
_PARTIAL_TIMEOUT_SECONDS = 24 * 3600


def get_cache_directory() -> Path:
    """Return the directory that holds the entries, under `PPGEN_CACHE_DIR` if that is set."""
    return Path(os.environ.get("PPGEN_CACHE_DIR") or platformdirs.user_cache_path("ppgen")) / "steps"


def get_or_build_entry(key: str, build: Callable[[Path], None]) -> Path:
    """Look up a cache entry, building it atomically if it is absent or damaged.

    Args:
        key: The entry's name.
        build: Writes the entry's files into the directory that it is given.

    Returns:
        The entry's directory.
    """
    root = get_cache_directory()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.name == "posix" and (root.stat().st_uid != os.getuid() or root.stat().st_mode & 0o022):
        raise PermissionError(f"other users can write to {root}, so code in it is not run")
    entry = root / key
    if not _is_intact(entry):
        with tempfile.TemporaryDirectory(prefix=_PARTIAL_PREFIX, dir=root) as scratch:
            built = Path(scratch) / key
            built.mkdir()
            build(built)
            files = [str(file.relative_to(built)) for file in built.rglob("*") if file.is_file()]
            checksums = {name: zlib.crc32((built / name).read_bytes()) for name in files}
            (built / _MANIFEST).write_text(json.dumps(checksums))
            with contextlib.suppress(OSError):  # another process built it concurrently
                if os.path.lexists(entry) and not _is_intact(entry):
                    entry.rename(Path(scratch) / f"{key}.damaged")
                built.rename(entry)
        _evict_entries(root)
    os.utime(entry)
    return entry


def _is_intact(entry: Path) -> bool:
    try:
        checksums = json.loads((entry / _MANIFEST).read_text())
        return all(zlib.crc32((entry / name).read_bytes()) == value for name, value in checksums.items())
    except (OSError, ValueError, AttributeError):
        return False


def _evict_entries(root: Path) -> None:
    """Remove the least recently used entries, and partial builds of killed processes. Ignore other files."""
    with contextlib.suppress(FileNotFoundError):  # another process is evicting
        for partial in root.glob(f"{_PARTIAL_PREFIX}*"):
            if time.time() - partial.lstat().st_mtime > _PARTIAL_TIMEOUT_SECONDS:
                shutil.rmtree(partial, ignore_errors=True)
        entries, total_bytes = [manifest.parent for manifest in root.glob(f"*/{_MANIFEST}")], 0
        for entry in sorted(entries, key=os.path.getmtime, reverse=True):
            total_bytes += sum(file.lstat().st_size for file in entry.rglob("*") if file.name != _MANIFEST)
            if total_bytes > _MAX_CACHE_BYTES:
                shutil.rmtree(entry, ignore_errors=True)

"""The layout of a checkpoint file: one section, with an identity and a state, for each stage of a run."""

from pathlib import Path
from typing import Any

from ppgen import storage

#: The stage of a `Trainer`, and the only one in a format-1 file.
TRAINING_STAGE = "training"
_KIND = "checkpoint"


def read_sections(path: storage.FilePath | None) -> tuple[dict[str, Any], bool]:
    """Read a checkpoint file.

    Args:
        path: The `checkpoint=` option. The file need not exist.

    Returns:
        The sections by stage, and whether format 1 started the run.

    Raises:
        BadFile: If the file is damaged or is not a checkpoint.
    """
    if path is None or not Path(path).exists():
        return {}, False
    kind, contents = storage.read(path)
    if kind != _KIND:
        raise storage.BadFile(f"'{path}' is a saved {kind}, not a checkpoint. Pass another checkpoint=.")
    return (contents["stages"], False) if "stages" in contents else ({TRAINING_STAGE: contents}, True)


def write_sections(path: storage.FilePath, sections: dict[str, Any], is_format_1: bool = False) -> None:
    """Replace a checkpoint file atomically.

    Args:
        path: The file.
        sections: For each stage, a dict with "identity" and "state".
        is_format_1: Whether format 1 started the run. It keeps that layout, and so that encoding of its data.
    """
    storage.write(path, _KIND, sections[TRAINING_STAGE] if is_format_1 else {"stages": sections})

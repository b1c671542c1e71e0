"""The user's cache folder, and files that appear whole or not at all."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path


def cache_dir() -> Path:
    """`mrc-nic` under $XDG_CACHE_HOME or ~/.cache, created if need be."""
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    # The XDG specification says to ignore an empty or relative value.
    folder = (base if base.is_absolute() else Path.home() / ".cache") / "mrc-nic"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_atomically(files: Mapping[Path, str]) -> None:
    """Write all the texts beside their places, and only then move them there."""
    drafts = {path: path.with_name(f".{path.name}.{uuid.uuid4().hex}") for path in files}
    try:
        for path, text in files.items():
            drafts[path].write_text(text, encoding="utf-8", newline="\n")
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)

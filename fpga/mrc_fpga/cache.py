"""The user's cache folder, and files that appear whole or not at all."""

import uuid
from collections.abc import Mapping
from pathlib import Path

from platformdirs import user_cache_path


def cache_dir() -> Path:
    """`mrc-nic` under $XDG_CACHE_HOME or ~/.cache, created if need be."""
    return user_cache_path("mrc-nic", ensure_exists=True)


def write_atomically(files: Mapping[Path, str]) -> None:
    """Write all the texts beside their places, and only then move them there."""
    drafts = {path: path.with_name(f".{path.name}.{uuid.uuid4().hex}") for path in files}
    try:
        for path, text in files.items():
            try:
                drafts[path].write_text(text, encoding="utf-8", newline="\n")
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from None
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)

"""Where data and caches live, and how a file is replaced without ever being half written."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """Return the folder for trained models: `ROBNB_CACHE`, or else the user's cache folder."""
    return Path(os.environ.get("ROBNB_CACHE") or platformdirs.user_cache_path("robnb")).expanduser()


def data_folder() -> Path:
    """Return the folder for data sets: `ROBNB_DATA`, or else `data` in the user's cache folder."""
    default = platformdirs.user_cache_path("robnb") / "data"
    return Path(os.environ.get("ROBNB_DATA") or default).expanduser()


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write, which takes the place of `target` only if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
        partial = Path(folder) / target.name
        yield partial
        partial.replace(target)


def write_text(target: Path, text: str) -> None:
    """Replace `target` with `text` in one step."""
    with replacing(target) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")

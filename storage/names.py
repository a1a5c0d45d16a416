"""The rules for model names, version labels and paths inside a bundle."""

import difflib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from storage.errors import InvalidBundle, InvalidValue

_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_EXTENSION = re.compile(r"(\.tar)?\.[A-Za-z][A-Za-z0-9]*$")
_JUNK = re.compile(
    r"""__MACOSX | \._.* | \.DS_Store | \.AppleDouble | \.Spotlight-V100 | \.Trashes | \.fseventsd | Icon\r
      | Thumbs\.db | ehthumbs\.db | desktop\.ini | \$RECYCLE\.BIN | .*:Zone\.Identifier
      | \.git | \.git(attributes|ignore|keep|modules|hub)
      | __pycache__ | .*\.py[co] | \.venv | \.ipynb_checkpoints | \.(mypy|pytest|ruff)_cache
      | \.manifest\.json(\.new)?""",
    re.VERBOSE | re.IGNORECASE,
)
_HUB_DOWNLOAD_METADATA = re.compile(r"(^|/)\.cache/huggingface/(?!hub/)")


def checked_label(kind: str, text: str) -> str:
    """Return `text` if it is a valid model name or version. `kind` says which, for the error."""
    if not _LABEL.fullmatch(text):
        raise InvalidValue(
            f"{kind} {text[:200]!r} is not allowed: use up to 128 letters, digits, dots, dashes and "
            "underscores, starting with a letter or a digit"
        )
    return text


def nearest(word: str, valid: Sequence[str]) -> str:
    """Return the hint for an error about an unknown `word`: the closest valid one, or else a list of them."""
    close = difflib.get_close_matches(word, valid, n=1)
    listed = ", ".join(valid[:20]) + (", ..." if len(valid) > 20 else "")
    return f'did you mean "{close[0]}"?' if close else f"choose from: {listed}"


def refuse_unknown_keys(given: Mapping[str, Any], valid: Sequence[str]) -> None:
    for key in given:
        if key not in valid:
            raise InvalidValue(f'unknown key "{key}"; {nearest(key, valid)}')


def base_name(filename: str) -> str:
    return re.split(r"[/\\]", filename)[-1]


def name_from_file(filename: str) -> str | None:
    """Make a valid model name from a file name. A final slash marks a folder, which has no extension."""
    stem = base_name(filename[:-1]) if filename.endswith("/") else _EXTENSION.sub("", base_name(filename))
    return label_from_text(stem)


def label_from_text(text: str) -> str | None:
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9._-]+", "-", plain).strip("._-")[:128] or None


def safe_path(entry: str) -> str:
    """Return an archive entry's name as a safe relative path, or raise. The archive's root gives ""."""
    path = unicodedata.normalize("NFC", entry.replace("\\", "/"))
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path.startswith("/") or re.match(r"[A-Za-z]:/", path) or ".." in parts:
        raise InvalidBundle(f"the entry {entry!r} points outside the bundle; pack it with relative paths")
    if re.search(r"[\x00\ud800-\udfff]", path):
        raise InvalidBundle(f"the entry {entry!r} has a name that is not UTF-8; rename it")
    if len(path.encode()) > 1024 or any(len(part.encode()) > 255 for part in parts):
        raise InvalidBundle(f"the entry {entry[:100]!r}... has too long a name; rename it")
    return "/".join(parts)


def is_junk(path: str) -> bool:
    """Whether this is a file that an OS or a tool leaves behind, which an import skips."""
    return any(map(_JUNK.fullmatch, path.split("/"))) or bool(_HUB_DOWNLOAD_METADATA.search(path))

"""Split an embedding model's input into its parts: a text, a picture, a sound, a video, or a mix."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from backends.errors import InputError
from backends.language.parameters import as_text
from backends.media import decoding, kinds
from backends.plugins.options import unknown

MODALITIES = ("text", "image", "audio", "video")

Parts = dict[str, Any]
"""An input's values by modality, in the order in which they were sent."""

_NAMES = {"text": "text", "image": "pictures", "audio": "audio", "video": "video"}
_FILE_URL = re.compile(r"\s*data:(?:(image|audio|video)/[\w.+-]+[;,]|[^,\s]{0,200};base64,)", re.IGNORECASE)


def split(item: Any, modalities: Collection[str], max_pixels: int) -> Parts:
    """Find what an item holds, for a model of these modalities. Media are not decoded yet."""
    if isinstance(item, str):
        return _from_string(item, modalities, max_pixels)
    item = decoding.unwrap(item)
    if isinstance(item, bytes):
        return _from_file(item, modalities, max_pixels)
    if isinstance(item, dict):
        return _from_object(item)
    if "image" in modalities and not isinstance(item, list):  # A handler may give a decoded picture.
        return {"image": item}
    return {_first(modalities): item}


def check_accepted(parts: Parts, accepted: Collection[frozenset[str]]) -> None:
    """Refuse an input unless its modalities are one of the sets that the model takes."""
    if frozenset(parts) in accepted:
        return
    known = frozenset[str]().union(*accepted)
    takes = f"this model takes {_listed(known, 'or')}"
    if lacking := parts.keys() - known:
        is_heard = "video" in lacking and "audio" in known
        hint = '; to embed a video\'s sound track, send it as {"audio": ...}' if is_heard else ""
        raise InputError(f"{takes}, not {_listed(lacking, 'or')}{hint}")
    if len(parts) == 1:
        raise InputError(
            f"{takes}, but not {_listed(parts, 'or')} alone; send an object with several of them"
        )
    raise InputError(f"{takes}, but cannot mix {_listed(parts, 'and')} in one input; send them apart")


def _from_string(text: str, modalities: Collection[str], max_pixels: int) -> Parts:
    if not (url := _FILE_URL.match(text)):
        if "text" in modalities:
            return {"text": text}
        content = decoding.file_content(text, decoding.FILE_NAMES[_first(modalities)])
        return _from_file(content, modalities, max_pixels)
    label = url[1] and url[1].lower()
    try:
        content = decoding.file_content(text, "a file")
    except InputError:
        if label or "text" not in modalities:
            raise
        return {"text": text}
    if kind := kinds.kind_of(content, max_pixels) or label:
        return {kind: content}
    return {"text": text} if "text" in modalities else {_first(modalities): content}


def _from_file(content: bytes, modalities: Collection[str], max_pixels: int) -> Parts:
    media = [modality for modality in modalities if modality != "text"]
    is_text = "text" in modalities and _is_text(content)
    if is_text and not media:  # The usual case needs no codec library.
        return {"text": content}
    if kind := kinds.kind_of(content, max_pixels):
        return {kind: content}
    if is_text or not media:
        return {"text": content}
    if len(media) == 1:  # Its decoder says best what is wrong.
        return {media[0]: content}
    raise InputError(
        f"the data is damaged, or of a format that is not recognised; this model takes "
        f"{_listed(modalities, 'or')}"
    )


def _from_object(item: dict[Any, Any]) -> Parts:
    for key in item:
        if key not in MODALITIES:
            raise InputError(unknown("key of an input", str(key)[:200], MODALITIES))
    parts = {key: value for key, value in item.items() if value is not None}
    if not parts:
        raise InputError(f"the input is empty; give it some of {', '.join(MODALITIES)}")
    if "text" in parts:
        if isinstance(parts["text"], list):
            raise InputError('an input\'s "text" must be one string')
        parts["text"] = as_text(parts["text"])
    if len(parts) > 1 and parts.get("text") == "":
        del parts["text"]
    return parts


def _is_text(content: bytes) -> bool:
    try:
        return "\0" not in content.decode()
    except UnicodeDecodeError:
        return False


def _first(modalities: Collection[str]) -> str:
    return next(iter(modalities))


def _listed(modalities: Iterable[str], conjunction: str) -> str:
    *others, last = (_NAMES[modality] for modality in sorted(modalities, key=MODALITIES.index))
    return f"{', '.join(others)} {conjunction} {last}" if others else last

"""Read a bundle's config files, however an editor or a shell has saved them."""

import json

from backends.errors import BundleError
from backends.plugins.base import Bundle


def read_text(bundle: Bundle, file: str, max_mib: int = 4, *, errors: str = "strict") -> str:
    """The text of a file in UTF-8 or UTF-16, without a byte order mark, and with plain newlines."""
    content = bundle.head(file, (max_mib << 20) + 1)
    if len(content) > max_mib << 20:
        raise BundleError(f'"{file}" is larger than {max_mib} MiB; put data in a file of its own')
    try:
        text = content.decode(json.detect_encoding(content), errors)
    except UnicodeError:
        raise BundleError(f'"{file}" is not UTF-8 text; save it as UTF-8') from None
    return text.replace("\r\n", "\n").replace("\r", "\n")

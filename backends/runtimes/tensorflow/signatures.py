"""Choose among a TensorFlow model's signatures. TFLite and TensorFlow Serving have them too."""

from collections.abc import Collection

from backends.errors import BundleError
from backends.plugins.options import unknown


def chosen_signature(wanted: str | None, offered: Collection[str]) -> str:
    """The signature to serve: `options.signature`, else the only one, else `serving_default`."""
    if wanted:
        if wanted not in offered:
            raise BundleError(unknown("options.signature", wanted, offered))
        return wanted
    if len(offered) == 1:
        return next(iter(offered))
    if "serving_default" not in offered:
        raise BundleError(
            f"the model has several signatures; set options.signature to one of: {', '.join(offered)}"
        )
    return "serving_default"

"""TorchServe's model archives, run by their own handlers."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from backends.errors import BundleError
from backends.plugins.base import Bundle, ImportDefaults, Runtime
from backends.plugins.context import Context
from backends.plugins.hookspecs import hookimpl
from backends.plugins.runner import Runner
from backends.runtimes.torchserve import archive, config

_MAX_SOURCE_BYTES = 4 << 20
_OUR_HANDLER = re.compile(rb"^(\xef\xbb\xbf)?(class Model|def (pre|post)process)\b", re.MULTILINE)
_THEIR_HANDLER = re.compile(rb"^\s*(def handle\b|handle\s*=|(from|import) ts\b)", re.MULTILINE)
_SUBCLASS = re.compile(rb"^class Model\(", re.MULTILINE)
_TOP_LEVEL_IMPORT = re.compile(rb"^(?:from|import)[ \t].*", re.MULTILINE)
# What TorchServe's own installation brings, so that archives do not name it, by the modules that need it.
_ASSUMED_PACKAGES = {
    "torchvision": {"torchvision", "image_classifier", "image_segmenter", "object_detector"},
    "captum": {"captum", "image_classifier", "image_segmenter", "object_detector", "vision_handler"}
    | {"text_classifier", "text_handler"},
}


@dataclass
class _NoOptions:
    """A handler's settings are in its archive's config file."""


class TorchServe(Runtime):
    name = "torchserve"
    modules = ("ts", "torch")
    install = "modelbay[torchserve]"
    options = _NoOptions
    priority = 100  # Whatever other files an archive holds, they are its handler's to open.

    def recognise(self, bundle: Bundle) -> bool:
        has_manifest = archive.MANIFEST in bundle.files or archive.WORKFLOW_MANIFEST in bundle.files
        return has_manifest and not _is_ported(bundle)

    def check(self, bundle: Bundle) -> None:
        if archive.WORKFLOW_MANIFEST in bundle.files and archive.MANIFEST not in bundle.files:
            raise BundleError(
                "TorchServe's workflows (.war) are not served; import each .mar, and call them in turn"
            )
        config.refuse_unserved(archive.read(bundle))

    def import_defaults(self, bundle: Bundle) -> ImportDefaults:
        found = archive.read(bundle)
        return ImportDefaults(
            name=found.name,
            version=found.version,
            version_alias=found.version,
            settings=config.backend_settings(found),
        )

    def libraries(self, bundle: Bundle) -> Collection[str]:
        return ("torch",)

    def requirements(self, bundle: Bundle) -> Sequence[str]:
        """The bound is looser than the extra's, as a requirements file often pins an older release."""
        imported = {archive.read(bundle).handler_module, *_imported_names(bundle)}
        assumed = [package for package, modules in _ASSUMED_PACKAGES.items() if modules & imported]
        return ["torch", "torchserve>=0.8", "pyyaml", *assumed]

    def _requirements_file(self, bundle: Bundle) -> str | None:
        return archive.read(bundle).requirements_file

    def load(self, bundle: Bundle, context: Context) -> Runner:
        if missing := self.unavailable():
            raise BundleError(missing)
        from backends.runtimes.torchserve.loading import load

        return load(bundle, context)


def _is_ported(bundle: Bundle) -> bool:
    """Whether it is an unpacked archive with a handler.py for modelbay, beside a manifest left over."""
    if "handler.py" not in bundle.files:
        return False
    source = bundle.head("handler.py", _MAX_SOURCE_BYTES)
    if not _OUR_HANDLER.search(source) or _THEIR_HANDLER.search(source):
        return False
    if _SUBCLASS.search(source) and b"def predict(" not in source:  # It may inherit `handle`.
        return False
    if archive.MANIFEST not in bundle.files:
        return True
    return not re.search(rb'"handler(\.py)?:\w', bundle.head(archive.MANIFEST, _MAX_SOURCE_BYTES))


def _imported_names(bundle: Bundle) -> set[str]:
    """The words in the unconditional imports of the archive's code. It is read, not run."""
    return {
        word.decode()
        for file in bundle.having(".py")
        for line in _TOP_LEVEL_IMPORT.findall(bundle.head(file, _MAX_SOURCE_BYTES))
        for word in re.findall(rb"\w+", line.partition(b"#")[0])
    }


@hookimpl
def modelbay_runtimes() -> list[Runtime]:
    return [TorchServe()]

"""Find the files in a bundle that were probably meant as its model.yaml or handler.py, but are not read."""

import re
from collections.abc import Collection

from storage.metadata import FILE_NAMES
from storage.records import Declared

_MAX_WARNINGS = 5
_SEPARATORS = r"[\s\u200b\ufeff.,_-]*"
_COPY_SUFFIX = r"(?:\s*\(\d+\))?"  # What a browser adds to a second download.
_NEAR_MISS = re.compile(
    rf"{_SEPARATORS}(?:(?P<yaml>model{_COPY_SUFFIX}{_SEPARATORS}(?:ya?ml|ymal|yalm|yam))|handler{_COPY_SUFFIX}{_SEPARATORS}py)"
    rf"(?P<extension>(?:\.(?:txt|rtf|ya?ml|py))*){_SEPARATORS}",
    re.IGNORECASE,
)


def warnings_about(files: Collection[str], declared: Declared) -> list[str]:
    """Return a warning for each misnamed file: why it is not read, and what to do.

    The model.yaml that was read is not among a version's files, so only `declared` can show that it had one.
    """
    has_metadata = declared != Declared(impl=declared.impl, labels=declared.labels)
    has_handler = "handler.py" in files
    warnings = []
    if "MLmodel" in files and declared.impl not in ("", "mlflow", "python"):
        warnings.append(
            f'"MLmodel" is not read, because the impl is {declared.impl}, which runs only the model file; '
            "to run it as MLflow does, put `impl: mlflow` in model.yaml, and import again"
        )
    for file in sorted(files):
        folder, _, name = file.rpartition("/")
        if not (found := _NEAR_MISS.fullmatch(name)):
            continue
        meant = "model.yaml" if found["yaml"] else "handler.py"
        if meant == "handler.py" and has_handler:
            continue
        if meant == "model.yaml" and folder and has_metadata:
            continue
        if declared.impl == "torchserve" and (folder or meant == "handler.py" or name in FILE_NAMES):
            continue  # The archive's own.
        if folder:
            cause = f"{meant} counts only at the top of the bundle; if it is meant as that, move it there"
        elif found["extension"]:
            cause = f"it has a second extension, which your system may hide; rename it to {meant}"
        elif re.search(r"\s", re.sub(_COPY_SUFFIX, "", name)):
            cause = f"its name has a space in it; rename it to {meant}"
        else:
            cause = f"the name must be exactly {meant}; rename it"
        warnings.append(f'"{file}" is not read, because {cause}, and import again')
    return warnings[:_MAX_WARNINGS]

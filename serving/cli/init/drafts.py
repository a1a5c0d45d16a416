"""The files that `modelbay init` writes. Anything that it has only guessed is written as a comment."""

import json
import re
import textwrap
from typing import Any

from serving.cli.init import pictures
from serving.cli.init.survey import FOREIGN_IMPLS, Survey
from serving.examples import file_for

_LABELS_FILE = re.compile(r"[^/]*(label|class|synset)[^/]*\.(txt|names|json)|[^/]*\.names", re.IGNORECASE)

_HANDLER_OPTIONS_COMMENT = (
    "The handler gives these a meaning, as it does labels, threshold and mapping: see `context`."
)

_MODEL_YAML = """\
# Every key is optional. To use one that is commented out, remove its "# ".
name: {name}
{impl}

# A version is any short label. Without one, each import gets the next number.
# version: 1

{labels}

# A site's tuning: scores below the threshold are dropped, and the rest renamed by the mapping.
# `modelbay distro` changes both on a running server.
# threshold: 0.5
# mapping: {{{label}: another name}}

# Packages that the code needs. They are checked at each load; `--environment bundle` installs them.
# requires: [numpy>=1.26]

{options_comment}
{options}

# Each worker runs these before it gets traffic. Give one an `output`, and a version that answers
# otherwise does not load.
{examples}
"""
_FOREIGN_MODEL_YAML = """\
# The model's own files give its name, version and settings, so this file is only for checks.
impl: {impl}

# Each worker runs these before it gets traffic. Give one an `output`, and a version that answers
# otherwise does not load.
{examples}
"""
_HOOKS = """\
# Optional code around the model. To use a function, remove the "# " from its lines.
{tensors}
{preprocess}


# This replaces the usual answer. {postprocess_gets}
# def postprocess(output, context):
#     return {{"result": output}}
"""
_PREPROCESS = """\
# This gets the request's JSON value, or a file's bytes. Raise ValueError to answer 400.
# def preprocess(item, context):
#     return item"""
_MODEL = """\
class Model:
    def __init__(self, context):
        # Each worker runs this once. The bundle's files are under context.path.
        self.options = context.options

    def predict(self, items, contexts):
        # An item is a request's JSON value, or a file's bytes. Return one result for each, in order.
        # Raise modelbay.InputError to answer 400.
        return [{"echo": item} for item in items]  # Put your model here.
"""
_STRUCTURE = """\
import torch


def build_structure() -> torch.nn.Module:
    # Return the untrained module, as your training script builds it. modelbay loads the weights into it.
    raise NotImplementedError("write build_structure() in model.py")
"""


def model_yaml(found: Survey) -> str:
    if found.impl in FOREIGN_IMPLS:
        return _FOREIGN_MODEL_YAML.format(impl=found.impl, examples=_examples(found))
    labels = found.status.model.labels if found.status and found.status.model else ()
    labels_file = next(filter(_LABELS_FILE.fullmatch, found.files), None)
    options = f"The runtime's options are: {', '.join(found.options)}." if found.options else None
    return _MODEL_YAML.format(
        name=json.dumps(found.name),
        impl=f"impl: {found.impl}" if found.impl else "# impl: python",
        labels=(
            f"# The files name {len(labels)} labels, so there is no need for `labels`."
            if labels
            else "# A classifier's labels, in the order of its scores: a list, or a file with one a line.\n"
            f"# labels: {json.dumps(labels_file) if labels_file else '[cat, dog]'}"
        ),
        label=json.dumps(labels[0]) if labels else "cat",
        options_comment=_comment(options or _HANDLER_OPTIONS_COMMENT),
        options=pictures.options_draft(found) or "# options: {}",
        examples=_examples(found),
    )


def _examples(found: Survey) -> str:
    if found.example is not None:
        return f"examples:\n  - input: {json.dumps(found.example)}"
    if found.status and (file := file_for(found.status)):
        return f"# examples:\n#   - file: {file}"
    if pictures.picture_input(found):
        return "# examples:\n#   - file: picture.jpg"
    return "# examples:\n#   - input: a real input"


def handler(found: Survey) -> str:
    if found.needs_model:
        return _MODEL
    inputs = found.status.inputs if found.status else []
    outputs = found.status.outputs if found.status else []
    described = [
        _comment(f"{side} {json.dumps(spec['name'])}: {spec['dtype'] or 'any type'}, {_shape(spec)}.") + "\n"
        for side, specs in (("Input", inputs), ("Output", outputs))
        for spec in specs
    ]
    return _HOOKS.format(
        tensors="".join(described),
        preprocess=_PREPROCESS,
        postprocess_gets="It gets this item's rows of each output, by name." if inputs else "",
    ).replace(" \n", "\n")


def structure(found: Survey) -> str:
    return _STRUCTURE


def _shape(spec: dict[str, Any]) -> str:
    return "any shape" if spec["shape"] is None else f"shape {json.dumps(spec['shape'])}"


def _comment(text: str) -> str:
    return textwrap.fill(text, 108, initial_indent="# ", subsequent_indent="# ")

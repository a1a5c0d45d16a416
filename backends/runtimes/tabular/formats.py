"""Tell the files of table models by their names and first bytes. The server does this, and runs none."""

import os
import re

from backends.plugins.base import Bundle

PICKLE_SUFFIXES = (".joblib", ".pkl", ".pickle", ".skops")
UNPACKED_SKOPS = "schema.json"
"""A .skops file is a zip, so one that is imported alone is unpacked. This is its index."""

XGBOOST_CLASSIFIERS = ("binary:logistic", "multi:softprob", "multi:softmax")
LIGHTGBM_CLASSIFIERS = ("binary", "multiclass", "multiclassova")

_BOOSTER_SUFFIXES = (".json", ".ubj", ".bst", ".xgb", ".lgb", ".txt", ".model", ".bin")
_XGBOOST = re.compile(rb'\s*\{\s*"learner"\s*:\s*\{\s*"attributes"|\{L\0{7}\x07learner|binf')
_LIGHTGBM = re.compile(rb"tree\r?\nversion=v\d")
_TAIL_BYTES = 1 << 14


def pickles(bundle: Bundle) -> list[str]:
    if UNPACKED_SKOPS in bundle.files and b'"__loader__"' in bundle.head(UNPACKED_SKOPS, 512):
        return [UNPACKED_SKOPS]
    return bundle.having(*PICKLE_SUFFIXES)


def is_skops(file: str) -> bool:
    return file == UNPACKED_SKOPS or file.lower().endswith(".skops")


def xgboost_models(bundle: Bundle) -> list[str]:
    return [file for file in _candidates(bundle) if is_xgboost(bundle, file)]


def lightgbm_models(bundle: Bundle) -> list[str]:
    return [file for file in _candidates(bundle) if is_lightgbm(bundle, file)]


def is_xgboost(bundle: Bundle, file: str) -> bool:
    """XGBoost's old binary format has no mark, so a .bst file counts unless it is LightGBM's."""
    if file.lower().endswith((".ubj", ".bst", ".xgb")):
        return not is_lightgbm(bundle, file)
    return bool(_XGBOOST.match(bundle.head(file, 128)))


def is_lightgbm(bundle: Bundle, file: str) -> bool:
    return bool(_LIGHTGBM.match(bundle.head(file, 32)))


def count_classes(bundle: Bundle, file: str) -> int:
    """How many classes a booster's file has. 0 for a regressor, and where only loading it would tell."""
    if is_lightgbm(bundle, file):
        found = re.search(rb"^num_class=(\d{1,5})\s.*?^objective=(\w+)", bundle.head(file, 512), re.M | re.S)
        return max(2, int(found[1])) if found and found[2].decode() in LIGHTGBM_CLASSIFIERS else 0
    if not is_xgboost(bundle, file) or b"regressor" in bundle.head(file, 1024).partition(b"feature_names")[0]:
        return 0
    with (bundle.path / file).open("rb") as stream:
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - _TAIL_BYTES))
        tail = stream.read().rpartition(b"learner_model_param")[2]
    # Each count is a string, which follows its key in JSON and in UBJSON alike.
    counts = re.findall(rb"num_(?:class|target)\D{1,12}(\d{1,5})", tail)
    is_classifier = any(name.encode() in tail for name in XGBOOST_CLASSIFIERS)
    return max(2, *map(int, counts)) if is_classifier and counts else 0


def _candidates(bundle: Bundle) -> list[str]:
    return list(bundle.files) if len(bundle.files) == 1 else bundle.having(*_BOOSTER_SUFFIXES)

"""Recognise what transformers' Trainer saves in order to resume, and serving does not need."""

import re
import shlex
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

CHECKPOINT = re.compile(r"checkpoint-\d+")
_STATE = "trainer_state.json"
# The folders are DeepSpeed's and FSDP's.
_OPTIMISER = ("optimizer.pt", "optimizer.bin", "rank*-optimizer.pt", "global_step*", "optimizer_0")
_OTHER_STATE = (
    "scheduler.pt",
    "scaler.pt",
    "rng_state*.pth",
    "training_args.bin",
    "zero_to_fp32.py",
    "pytorch_model_fsdp*",
)
# Logs and results, and the tokenizer and configuration that training scripts save before they train.
_RECORDS = re.compile(r"(runs|logs|wandb)/.+|\.DS_Store|\.git\w+|[^/]+\.(jsonl?|txt|md|log|jinja|model)")


def is_output(file: str) -> bool:
    """Whether a Trainer's output folder may have such a file before it has a final model."""
    return is_training_state(file) or bool(_RECORDS.fullmatch(file))


def is_training_state(file: str) -> bool:
    """Whether the file is a Trainer's record of how far it got, or lies in one of its checkpoints."""
    top = file.partition("/")[0]
    patterns = (*_OPTIMISER, *_OTHER_STATE)
    return bool(CHECKPOINT.fullmatch(top)) or any(fnmatchcase(top, pattern) for pattern in patterns)


def checkpoints_in(files: Collection[str]) -> list[str]:
    """The checkpoint-N folders at the top, the earliest first."""
    folders = (file.removesuffix(f"/{_STATE}") for file in files if file.endswith(f"/{_STATE}"))
    return sorted(filter(CHECKPOINT.fullmatch, folders), key=lambda name: int(name.rpartition("-")[2]))


def warnings_about(sizes: Mapping[str, int]) -> list[str]:
    """Say how much of a bundle is only for resuming the training. `sizes` has each file's bytes.

    The advice names a command, as it is also shown for archives, and by commands that have no `--exclude`.
    """
    if not any(file.endswith(_STATE) for file in sizes):
        return []
    from rich import filesize  # Workers import this module too, and have no use for it.

    def under(*patterns: str) -> list[str]:
        return [file for file in sizes if any(fnmatchcase(file.partition("/")[0], p) for p in patterns)]

    def share(files: list[str]) -> str:
        part, whole = sum(sizes[file] for file in files), sum(sizes.values())
        return f"{filesize.decimal(part)} of its {filesize.decimal(whole)}"

    warnings = []
    if _STATE in sizes and (patterns := [pattern for pattern in _OPTIMISER if under(pattern)]):
        flags = " ".join(f"--exclude {shlex.quote(pattern)}" for pattern in patterns)
        warnings.append(
            f"{share(under(*patterns))} is optimiser state, which only training needs; to leave that out, "
            f"give its folder to `modelbay import` with `{flags}`"
        )
    has_final_model = "config.json" in sizes  # Without one, it is a checkpoint that is served.
    if has_final_model and (folders := checkpoints_in(sizes)):
        warnings.append(
            f"{share(under(*folders))} is a Trainer's checkpoints, with their optimiser state; to leave "
            "those out, give its folder to `modelbay import` with `--exclude 'checkpoint-*'`"
        )
    return warnings

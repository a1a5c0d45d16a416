"""Recognise what transformers' Trainer saves in order to resume, and serving does not need."""

import re
import shlex
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

CHECKPOINT = re.compile(r"checkpoint-\d+")
_STATE = "trainer_state.json"
# The folders are DeepSpeed's and FSDP's.
_OPTIMISER = ("optimizer.pt", "optimizer.bin", "rank*-optimizer.pt", "global_step*", "optimizer_0")
_OTHER_STATE = ("scheduler.pt", "scaler.pt", "rng_state*.pth", "training_args.bin", "zero_to_fp32.py")
_RECORDS = re.compile(
    r"(runs|logs|wandb)/.+|README\.md|\.DS_Store|\.gitignore|(\w+_results|trainer_state)\.json|[^/]+\.log"
)


def is_output(file: str) -> bool:
    """Whether a Trainer writes such a file to its output folder before it has saved a final model."""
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
    """Say how much of a bundle is only for resuming the training. `sizes` has each file's bytes."""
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
            f"import it with `{flags}`"
        )
    if folders := checkpoints_in(sizes):
        warnings.append(
            f"{share(under(*folders))} is a Trainer's checkpoints, with their optimiser state; to leave "
            "those out, import it with `--exclude 'checkpoint-*'`"
        )
    return warnings

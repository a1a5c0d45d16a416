"""Decide with the checkpoint's own `inference.py`, if it is the one that the backend has pinned."""

import hashlib
import sys
from itertools import islice
from types import ModuleType
from typing import Any

import torch

from backends.errors import BundleError, InputError
from backends.huggingface import checkpoints, models
from backends.language.decision.scorers import Case, Scored, Scoring
from backends.plugins.context import Context

_QUESTIONS_PER_CALL = 16
_USUAL_LENGTH = 4096


class EngineScorer:
    def __init__(self, context: Context) -> None:
        if context.options["int8"] or context.options["dtype"] != "auto" or context.options["device_map"]:
            raise BundleError(
                "inference.py loads the model itself, so dtype, int8 and device_map cannot be set"
            )
        self.max_length = context.options["max_length"] or _USUAL_LENGTH
        engine = _pinned_module(context).DecisionEngine
        self._engine: Any = checkpoints.load_by_own_code(
            lambda path: engine(path, max_length=self.max_length, device=context.device), context
        )
        parts = getattr(self._engine, "__dict__", {}).values()
        modules: list[Any] = [each for each in parts if isinstance(each, torch.nn.Module)]
        self.model: Any = modules[0] if modules else None
        for module in modules:
            models.allow_for_half_precision(module, context)
        self.tokenizer: Any = next((each for each in parts if hasattr(each, "pad_token_id")), None)
        self._read: list[str] = []
        if self.tokenizer and (embeddings := getattr(self.model, "get_input_embeddings", None)):
            embeddings().register_forward_pre_hook(self._overhear)

    def _overhear(self, _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        """The engine does not say what it asked the model, so listen at the model's door."""
        for row in inputs[0].reshape(-1, inputs[0].shape[-1]).tolist():
            kept = [at for at, token in enumerate(row) if token != self.tokenizer.pad_token_id] or [0]
            self._read.append(
                self.tokenizer.decode(row[kept[0] : kept[-1] + 1], clean_up_tokenization_spaces=False)
            )

    def score(self, case: Case) -> Scoring:
        chances: dict[str, list[float]] = {}
        texts, tokens, names = [], 0, iter(case.questions)
        while some := list(islice(names, _QUESTIONS_PER_CALL)):
            self._read = []
            try:
                reply = self._engine.predict(
                    {"state": case.state, "questions": {n: case.as_sent[n] for n in some}}
                )
            except ValueError as error:
                raise InputError(str(error)) from error
            chances |= {
                name: [*map(float, case.questions[name].chances_in(reply["answers"][name]))] for name in some
            }
            texts += self._read
            tokens += int(reply["usage"]["input_tokens"])
            yield
        return Scored(case, chances, texts, tokens)


def _pinned_module(context: Context) -> ModuleType:
    """Runs the very bytes that were hashed, without putting the bundle on the import path."""
    file = context.path / "inference.py"
    code = file.read_bytes()
    found, pinned = hashlib.sha256(code).hexdigest(), context.backend_options.get("inference_sha256")
    if str(pinned).lower().removeprefix("sha256:") != found:
        problem = f"the backend pins {pinned}" if pinned else "the backend itself pins none"
        raise BundleError(
            f"inference.py has the SHA-256 {found}, and {problem}, so it was not run. If you have read it "
            f"and trust it, give the backend --option inference_sha256={found}"
        )
    module = sys.modules["inference"] = ModuleType("inference")
    module.__file__ = str(file)
    exec(compile(code, file, "exec", dont_inherit=True), vars(module))
    return module

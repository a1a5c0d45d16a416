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
_DEFAULT_MAX_LENGTH = 4096


class EngineScorer:
    """Scores with the `DecisionEngine` in the checkpoint's inference.py. A `Decider` owns it."""

    def __init__(self, context: Context) -> None:
        if context.options["int8"] or context.options["dtype"] != "auto" or context.options["device_map"]:
            raise BundleError(
                "inference.py loads the model itself, so dtype, int8 and device_map cannot be set"
            )
        self.max_length = context.options["max_length"] or _DEFAULT_MAX_LENGTH
        engine = _pinned_module(context).DecisionEngine
        self._engine: Any = checkpoints.load_by_own_code(
            lambda path: engine(path, max_length=self.max_length, device=context.device), context
        )
        attributes = getattr(self._engine, "__dict__", {}).values()
        modules: list[Any] = [attribute for attribute in attributes if isinstance(attribute, torch.nn.Module)]
        self.model: Any = modules[0] if modules else None
        for module in modules:
            models.allow_for_half_precision(module, context)
        self.tokenizer: Any = next(
            (attribute for attribute in attributes if hasattr(attribute, "pad_token_id")), None
        )
        self._prompts: list[str] = []
        if self.tokenizer and (embeddings := getattr(self.model, "get_input_embeddings", None)):
            embeddings().register_forward_pre_hook(self._record_prompts)

    def _record_prompts(self, _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        """Record the text that reaches the embedding layer, as the engine does not report its prompts."""
        for row in inputs[0].reshape(-1, inputs[0].shape[-1]).tolist():
            kept = [
                position for position, token in enumerate(row) if token != self.tokenizer.pad_token_id
            ] or [0]
            self._prompts.append(
                self.tokenizer.decode(row[kept[0] : kept[-1] + 1], clean_up_tokenization_spaces=False)
            )

    def score(self, case: Case) -> Scoring:
        probabilities: dict[str, list[float]] = {}
        texts = []
        tokens = 0
        names = iter(case.questions)
        while batch := list(islice(names, _QUESTIONS_PER_CALL)):
            self._prompts = []
            try:
                reply = self._engine.predict(
                    {"state": case.state, "questions": {name: case.as_sent[name] for name in batch}}
                )
            except ValueError as error:
                raise InputError(str(error)) from error
            probabilities |= {
                name: [*map(float, case.questions[name].probabilities_in(reply["answers"][name]))]
                for name in batch
            }
            texts += self._prompts
            tokens += int(reply["usage"]["input_tokens"])
            yield
        return Scored(case, probabilities, texts, tokens)


def _pinned_module(context: Context) -> ModuleType:
    """Import inference.py if its SHA-256 is the pinned one.

    It runs the very bytes that were hashed, and does not put the bundle on the import path.
    """
    file = context.path / "inference.py"
    code = file.read_bytes()
    found = hashlib.sha256(code).hexdigest()
    pinned = context.backend_options.get("inference_sha256")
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

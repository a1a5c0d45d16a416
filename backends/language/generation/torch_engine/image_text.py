"""Run any image-and-text model one sequence at a time, through the steps that its `generate` takes."""

from typing import Any

import torch

from backends.language.generation.decoder import Chunk
from backends.language.generation.torch_engine.decoders import SequentialDecoder


class ImageTextDecoder(SequentialDecoder):
    """Leaves positions, masks and cross-attention to the model, as each family has its own for pictures.

    A sequence's `model_cache` is its last output, and the keyword arguments that `generate` would carry.
    """

    def __init__(self, model: Any, *, splits_prompts: bool) -> None:
        super().__init__(model, max_cached_step=torch.inf)
        self.splits_prompts = splits_prompts

    def _run_alone(self, chunk: Chunk) -> torch.Tensor:
        model = self._model
        cache = chunk.cache
        ids = torch.tensor([[*cache.tokens, *chunk.tokens]], device=model.device)
        if cache.length:
            kwargs = model._update_model_kwargs_for_generation(
                *cache.model_cache, num_new_tokens=len(chunk.tokens)
            )
        else:
            kwargs = self._first_kwargs(chunk, ids)
        if "logits_to_keep" in self._parameters:
            kwargs["logits_to_keep"] = max(chunk.logits_to_keep, 1)
        inputs = model.prepare_inputs_for_generation(
            ids, next_sequence_length=len(chunk.tokens), is_first_iteration=not cache.length, **kwargs
        )
        output = model(**inputs, return_dict=True)
        cache.model_cache = (output, kwargs)
        cache.tokens += chunk.tokens
        logits: torch.Tensor = output.logits[0]
        return logits[len(logits) - chunk.logits_to_keep :].float()

    def _first_kwargs(self, chunk: Chunk, ids: torch.Tensor) -> dict[str, Any]:
        model = self._model
        kwargs: dict[str, Any] = {"use_cache": True, "attention_mask": torch.ones_like(ids)}
        for name, tensor in chunk.picture_tensors().items():
            kwargs[name] = tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        if "position_ids" in self._parameters:
            kwargs["position_ids"] = model._prepare_position_ids_for_generation(ids, kwargs)
        return kwargs

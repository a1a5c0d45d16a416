"""Embedding and rerank models, through sentence-transformers so that each follows its own configuration."""

import dataclasses
from functools import partial
from typing import Any

import msgspec
import sentence_transformers
import torch
import transformers
from sentence_transformers.sentence_transformer.modules import Transformer

from backends.errors import BundleError, InputError
from backends.huggingface import checkpoints, models
from backends.lanes import Lanes
from backends.language import padding
from backends.language.embedding.planning import Costs, Planned, run_planned
from backends.language.embedding.runner import PICTURE, Embedder, count_tokens
from backends.language.parameters import check_ids, checked, checked_parameters
from backends.plugins.context import Context
from backends.plugins.runner import Runner


def _load(kind: Any, context: Context, may_lack: tuple[str, ...] = ()) -> Any:
    """Load a sentence-transformers model of the class `kind`, as the backend's options say."""
    arguments = models.placement(context)
    # With a device map, `device` is ignored, and only transformers' modules move.
    if not context.options["device_map"]:
        arguments.pop("device_map", None)
    loader = partial(
        kind,
        device=context.device,
        trust_remote_code=context.options["trust_remote_code"],
        model_kwargs=arguments,
    )
    model, _ = checkpoints.load(loader, context, may_lack=may_lack)
    if "text" in model.modalities and isinstance(model.tokenizer, transformers.PreTrainedTokenizerBase):
        models.check_tokenizer(model.tokenizer)
    for module in model.modules():
        if isinstance(module, Transformer) and isinstance(
            module.tokenizer, transformers.PreTrainedTokenizerBase
        ):
            module.max_seq_length = models.text_limit(module.auto_model, module.max_seq_length)
            models.ensure_pad_token(module.tokenizer)
    models.allow_for_half_precision(model, context)
    return models.quantised(model.eval(), context)


class SentenceEmbedder(Embedder):
    """Embeds texts or pictures with a `SentenceTransformer`."""

    def __init__(self, context: Context) -> None:
        self.model = model = _load(sentence_transformers.SentenceTransformer, context, may_lack=("pooler.",))
        self.batchable = context.options["batchable"] is not False
        self.modalities = [modality for modality in ("text", "image") if modality in model.modalities]
        self.max_length = model.max_seq_length if (model.max_seq_length or 0) < models.UNLIMITED else None
        self.tokenizer = model.tokenizer if self.modalities == ["text"] else None
        self.prompts = model.prompts
        self.default_prompt = model.default_prompt_name
        self.check_padding(context.rounding)
        self.preheat()

    def token_count(self, text: str) -> int:
        return len(self.model.tokenizer.encode(text))

    def decode(self, ids: list[int]) -> str:
        check_ids(ids, len(self.model.tokenizer))
        return str(self.model.tokenizer.decode(ids, skip_special_tokens=True))

    def encode(self, values: list[Any], kind: Any) -> Any:
        # These two also pick the route in a model that treats queries and documents differently.
        encode = {"query": self.model.encode_query, "document": self.model.encode_document}.get(kind)
        prompt = None if kind is PICTURE else kind
        return (encode or self.model.encode)(
            values, prompt_name=prompt, batch_size=len(values), show_progress_bar=False
        )


class PictureEmbedder(Embedder):
    """Embeds pictures with a vision model that has no sentence-transformers configuration.

    The vector is the model's pooled output, or else the hidden state of its first token.
    """

    modalities = ("image",)

    def __init__(self, context: Context) -> None:
        self.model, missing = models.load("AutoModel", context, may_lack=("pooler.",))
        self._pooled = not missing
        trust = context.options["trust_remote_code"]
        self._processor = transformers.AutoImageProcessor.from_pretrained(
            context.path, trust_remote_code=trust
        )
        self.batchable = context.options["batchable"] is not False
        self.preheat()

    def encode(self, values: list[Any], kind: Any) -> Any:
        pixels = [self._processor(picture, return_tensors="pt")["pixel_values"] for picture in values]
        if len({tensor.shape for tensor in pixels}) > 1:
            return [self.encode([picture], kind)[0] for picture in values]
        with torch.inference_mode():
            output = self.model(torch.cat(pixels).to(self.model.device, self.model.dtype))
        pooled = output.get("pooler_output") if self._pooled else None
        return (output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)).float().cpu().numpy()


class _Pair(msgspec.Struct, forbid_unknown_fields=True):
    query: str
    document: str


class _RerankParameters(msgspec.Struct):
    truncate: bool = True


class Reranker(Runner):
    """Scores query-document pairs with a `CrossEncoder`. One worker owns it."""

    task = "rerank"
    parameters = _RerankParameters.__struct_fields__
    lanes: Lanes | None = None

    def __init__(self, context: Context) -> None:
        self.model = _load(sentence_transformers.CrossEncoder, context)
        if self.model.num_labels != 1:
            raise BundleError(f"a reranker gives one score, and this model gives {self.model.num_labels}")
        self.batchable = context.options["batchable"] is not False and padding.is_harmless(
            self._logits, context.rounding
        )
        activations = {"sigmoid": torch.nn.Sigmoid(), "none": torch.nn.Identity()}
        self._activation = activations.get(context.options["activation"])
        self.tokenizer = self.model.tokenizer
        self.preheat()

    def preheat(self, padding_cost: float = 1.0) -> None:
        """Warm the model up, measure what a pass costs, and fill in `facts`."""

        def run(rows: int, words: int) -> int:
            pair = ("word", " ".join(["word"] * words))
            scores = self._score([pair] * (rows if self.batchable else 1), None)
            return len(scores) * min(self._token_count(pair), self.model.max_seq_length)

        self._costs = Costs.measure(run, padding_cost)
        self.batch_seconds = self._costs.batch_seconds
        self.facts = {"max_model_len": self.model.max_seq_length, "costs": dataclasses.asdict(self._costs)}

    def sample(self) -> Any:
        return {"query": "Hello?", "document": "Hello."}

    def prepare(self, item: Any, context: Context) -> Planned:
        if not isinstance(item, dict):
            raise InputError('this model takes {"query": ..., "document": ...}')
        pair = msgspec.structs.astuple(checked(item, _Pair))
        truncate = checked_parameters(context.parameters, _RerankParameters).truncate
        return Planned(
            pair, count_tokens(self._token_count(pair), self.model.max_seq_length, truncate, context)
        )

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        return run_planned(items, self._costs, self._score, self.lanes)

    def _token_count(self, pair: tuple[str, ...]) -> int:
        return len(self.model.tokenizer([pair[0]], [pair[1]], verbose=False)["input_ids"][0])

    def _score(self, pairs: list[Any], _: Any) -> Any:
        return self.model.predict(
            pairs, batch_size=len(pairs), activation_fn=self._activation, show_progress_bar=False
        )

    def _logits(self, texts: list[str]) -> Any:
        pairs = [("a", text) for text in texts]
        return self.model.predict(pairs, activation_fn=torch.nn.Identity(), show_progress_bar=False)

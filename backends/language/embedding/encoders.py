"""Embedding and rerank models, through sentence-transformers so that each follows its own configuration."""

import dataclasses
from functools import partial
from typing import Any

import msgspec
import PIL.Image
import sentence_transformers
import torch
import transformers
from sentence_transformers.base import modality as guessing
from sentence_transformers.sentence_transformer.modules import Transformer

from backends.engines.lanes import Lanes
from backends.errors import BundleError, InputError
from backends.huggingface import checkpoints, models
from backends.language import padding
from backends.language.embedding import modality_trials
from backends.language.embedding.inputs import MODALITIES, Parts
from backends.language.embedding.media_encoder import MediaEncoder
from backends.language.embedding.planning import Costs, Planned, run_planned
from backends.language.embedding.runner import PICTURE, TEXT, Embedder, Parameters, count_tokens
from backends.language.parameters import check_ids, checked, checked_parameters
from backends.plugins.context import Context
from backends.plugins.runner import Runner

_FEATURES = object()
"""The `Planned.kind` of what a `MediaEncoder` has prepared."""


def _keep_strings_as_text() -> None:
    """Stop sentence-transformers, in this process, from opening a string that names a picture or the like.

    It has no setting for this, and guesses in several places: for a model, a router and each half of a pair.
    """
    for guess in ("is_image_url_or_path", "is_audio_url_or_path", "is_video_url_or_path"):
        if not hasattr(guessing, guess):
            raise BundleError(
                f"sentence-transformers {sentence_transformers.__version__} might open URLs that it finds in "
                "texts; install the version that modelbay's constraints.txt names"
            )
        setattr(guessing, guess, lambda text: False)


def _load(kind: Any, context: Context, may_lack: tuple[str, ...] = ()) -> Any:
    """Load a sentence-transformers model of the class `kind`, as the backend's options say."""
    _keep_strings_as_text()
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
    """Embeds whatever a `SentenceTransformer` takes: texts, pictures, sounds, videos and mixes of them."""

    def __init__(self, context: Context) -> None:
        self.model = model = _load(sentence_transformers.SentenceTransformer, context, may_lack=("pooler.",))
        self.batchable = context.options["batchable"] is not False
        self.max_length = model.max_seq_length if (model.max_seq_length or 0) < models.UNLIMITED else None
        self._media = MediaEncoder(model, self.max_length)
        self._findings = modality_trials.find(model, self._media, context.options["drop_modules"])
        self.accepted = self._findings.accepted
        self.modalities = [name for name in MODALITIES if any(name in mix for mix in self.accepted)]
        if "text" not in self.modalities:  # Whisper's length, for one, is that of its unused decoder.
            self.max_length = None
        self.tokenizer = model.tokenizer if {*model.modalities} <= {"text", "message"} else None
        processor = getattr(model[0], "processor", None)
        self._placeholders = getattr(processor, "all_special_multimodal_tokens", ())
        self.prompts = model.prompts
        self.default_prompt = model.default_prompt_name
        self.check_padding(context.rounding)
        self.preheat()

    def preheat(self, padding_cost: float = 1.0) -> None:
        super().preheat(padding_cost)
        if len(self.modalities) > 1:
            self.facts = {**self.facts, "mixed_inputs": any(len(mix) > 1 for mix in self.accepted)}
        if self._findings.warnings:
            self.facts = {**self.facts, "warnings": self._findings.warnings}

    def sample(self) -> Any:
        if TEXT in self.accepted:
            return super().sample()
        return {name: self._media.sample(name) for name in MODALITIES if name in self._findings.accepted[0]}

    def sample_vector(self) -> Any:
        if TEXT in self.accepted:
            return super().sample_vector()
        return self._media.embed(self._media.features(self.sample()))

    def prepare_text(self, text: str, parameters: Parameters, context: Context) -> Planned:
        for placeholder in self._placeholders:
            if placeholder in text:  # The processor may refuse it, which must not fail a whole batch.
                return self.prepare_media({"text": text}, parameters, context)
        return super().prepare_text(text, parameters, context)

    def prepare_media(self, parts: Parts, parameters: Parameters, context: Context) -> Planned:
        if parts.keys() == {"image"} and not self._findings.has_picture_tokens:  # These can share a pass.
            return super().prepare_media(parts, parameters, context)
        return Planned(
            self._media.prepare(parts, parameters.input_type, parameters.truncate, context), 1, _FEATURES
        )

    def token_count(self, text: str) -> int:
        return len(self.model.tokenizer.encode(text))

    def decode(self, ids: list[int]) -> str:
        check_ids(ids, len(self.model.tokenizer))
        return str(self.model.tokenizer.decode(ids, skip_special_tokens=True))

    def encode(self, values: list[Any], kind: Any) -> Any:
        if kind is _FEATURES:
            return [*map(self._media.embed, values)]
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
    accepted = (frozenset(modalities),)

    def __init__(self, context: Context) -> None:
        self.model, missing = models.load("AutoModel", context, may_lack=("pooler.",))
        self._pooled = not missing
        trust = context.options["trust_remote_code"]
        self._processor = transformers.AutoImageProcessor.from_pretrained(
            context.path, trust_remote_code=trust
        )
        self.batchable = context.options["batchable"] is not False
        self.preheat()

    def sample(self) -> Any:
        return PIL.Image.new("RGB", (64, 64))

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

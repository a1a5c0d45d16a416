"""Fill-mask: the likeliest tokens for each mask in a text."""

from typing import Annotated, Any, ClassVar, NamedTuple

from msgspec import Meta, Struct

from backends.errors import InputError
from backends.language.parameters import as_text, checked_parameters
from backends.plugins.context import Context
from backends.runtimes.transformers import passes
from backends.runtimes.transformers.tasks import TextRunner, in_groups

_MAX_MASKS = 32
_MAX_TOKENS = 100  # Of `top_k` and `targets`. Each repeats the text in the answer.


class _Parameters(Struct):
    top_k: Annotated[int, Meta(ge=1, le=_MAX_TOKENS)] = 5
    targets: Annotated[list[str], Meta(min_length=1, max_length=_MAX_TOKENS)] | str | None = None
    truncate: bool = False


class _Group(NamedTuple):
    """What the texts of one call to the pipeline have in common."""

    length: int
    top_k: int
    targets: tuple[str, ...]


class MaskFiller(TextRunner):
    """Ranks the tokens that may stand for a text's mask. One worker owns it."""

    task = "fill-mask"
    architectures: ClassVar = {"ForMaskedLM": "AutoModelForMaskedLM"}
    has_labels = False
    parameters = _Parameters.__struct_fields__

    def __init__(self, pipeline: Any, context: Context) -> None:
        super().__init__(pipeline, context)
        self._vocabulary = self.tokenizer.get_vocab()
        self.facts = {"mask_token": self.tokenizer.mask_token}

    def sample(self) -> str:
        return f"Hello {self.tokenizer.mask_token}."

    def prepare(self, item: Any, context: Context) -> tuple[_Group, str]:
        text = as_text(item)
        given = checked_parameters(context.parameters, _Parameters)
        length = self._length_bucket({"text": text}, context) * self._bucket_size
        self._check_masks(text)
        targets = [given.targets] if isinstance(given.targets, str) else given.targets or ()
        top_k = min(given.top_k, len(self._vocabulary))
        return _Group(length, top_k, tuple(map(self._as_token, targets))), text

    def _check_masks(self, text: str) -> None:
        mask = self.tokenizer.mask_token
        count, kept = (
            self.tokenizer.encode(text, truncation=cut, verbose=False).count(self.tokenizer.mask_token_id)
            for cut in (False, True)
        )
        if not count:
            raise InputError(f"the text has no mask; put {mask} where a token is to be filled in")
        if count > _MAX_MASKS:
            raise InputError(f"the text has {count} masks, and may have {_MAX_MASKS}; send it in parts")
        if kept < count:
            limit = self.tokenizer.model_max_length
            raise InputError(f"a {mask} lies past the {limit} tokens that this model takes; shorten the text")

    def _as_token(self, target: str) -> str:
        """The pipeline would score a longer word's first token in its place."""
        tokens = [target] if target in self._vocabulary else self.tokenizer.tokenize(target)
        if len(tokens) != 1 or tokens == [self.tokenizer.unk_token]:
            raise InputError(
                f'the target "{target[:50]}" is not one token of this model\'s vocabulary; leave it out',
                param="targets",
            )
        return str(tokens[0])

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        return in_groups([(item[0], item) for item in items], self._fill)

    def _fill(self, items: list[tuple[_Group, str]]) -> list[Any]:
        group = items[0][0]
        filled = self._pipeline(
            [text for _, text in items],
            top_k=group.top_k,
            targets=[*group.targets] or None,
            tokenizer_kwargs={"truncation": True},
            # Each token gets a score for the whole vocabulary, which takes much memory.
            batch_size=max(1, min(len(items), passes.TOKENS_PER_PASS // group.length)),
        )
        return [filled] if len(items) == 1 else list(filled)  # The pipeline unwraps a list of one.

"""Hold a sequence to a grammar, token by token, with llguidance."""

import codecs
from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.errors import InputError

_CACHED_GRAMMARS = 32


class Constraint:
    """One sequence's place in its grammar. Its output parser owns it."""

    def __init__(self, matcher: Any, tokenizer: Any, param: str) -> None:
        """`param` is the request parameter that the grammar comes from."""
        self.end_tokens: list[int] = tokenizer.eos_tokens
        """They are allowed only where the grammar may end."""
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._param = param
        self._utf8 = codecs.getincrementaldecoder("utf-8")()

    @property
    def is_finished(self) -> bool:
        return bool(self._matcher.is_stopped())

    def allowed_tokens(self, vocab_size: int) -> NDArray[np.bool_]:
        """Whether each token may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)

    def add(self, token: int) -> str:
        """Advance by an allowed token, and return the whole characters that it adds."""
        self._matcher.consume_token(token)
        self._check()
        if token in self.end_tokens:
            return ""
        return self._utf8.decode(self._tokenizer.decode_bytes([token]))

    def start_with(self, text: str) -> bool:
        """Advance by text that was written freely, if the grammar can start with it."""
        tokens = self._tokenizer.tokenize_str(text, parse_special=True)
        if self._matcher.validate_tokens(tokens) < len(tokens):
            return False
        return bool(self._matcher.consume_tokens(tokens))

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:300]
            raise InputError(
                f"the schema is too complex to follow, or nothing satisfies it ({reason}); simplify it",
                param=self._param,
            )


class GrammarCompiler:
    """Makes constraints for one model's tokens, and keeps its recent grammars. The `Generator` owns it."""

    def __init__(self, tokenizer: Any, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._source = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = sorted(end_tokens)
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def constraint(self, grammar: str, param: str) -> Constraint:
        """`grammar` is in llguidance's Lark syntax."""
        constraint = Constraint(self._compiled(grammar).deep_copy(), self._tokenizer, param)
        constraint.allowed_tokens(self._vocab_size)  # This raises for a grammar that did not compile.
        return constraint

    def literal(self, text: str) -> str:
        """Return a grammar's term for a tag, which may be one special token or be spelled out."""
        spelled = f'"{text}"'
        token, *others = self._tokenizer.tokenize_str(text, parse_special=True)
        if others or not self._tokenizer.is_special_token(token):
            return spelled
        return f"(<[{token}]> | {spelled})"

    def _compile(self, grammar: str) -> Any:
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        return llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)

    @cached_property
    def _tokenizer(self) -> Any:
        """Built on first use, as it takes about a second."""
        import llguidance.hf

        size = max(self._vocab_size, len(self._source))
        try:
            return llguidance.hf.from_tokenizer(self._source, size, self._end_tokens or None)
        except ValueError as error:
            raise InputError(
                f"JSON answers and tool calls need a tokenizer that can spell any bytes, and this model's "
                f"cannot be used: {str(error)[:200]}"
            ) from None

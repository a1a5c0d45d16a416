"""A scripted model: any causal model, with its forward pass replaced. All else is the real generation loop.

It says what its prompt last has in `script()`'s marks, and then ends. Where a constraint forbids that, it
says the first token that is allowed.
"""

import inspect
import sys

import torch

START, END = "\x02", "\x03"
_INSTALL = """
from backends.language.generation.runner import Generator
Generator._run = run
"""


def script(text):
    return f"{START}{text}{END}"


def run(generator, chunks):
    vocabulary = generator._requests._vocabulary
    [start], [end] = map(vocabulary.encode_plain, (START, END))
    results = []
    for chunk in chunks:
        cache = chunk.cache
        cache.tokens += chunk.tokens
        logits = torch.zeros(chunk.logits_to_keep, vocabulary.size)
        if chunk.logits_to_keep and cache.model_cache is None:
            places = [place for place, token in enumerate(cache.tokens) if token == start]
            first = places[-1] + 1 if places else cache.length
            cache.model_cache = iter(cache.tokens[first : [*cache.tokens, end].index(end, first)])
        if chunk.logits_to_keep:
            logits[-1, next(cache.model_cache, vocabulary.tokenizer.eos_token_id)] = 100
        results.append(logits)
    return results


def add_to(folder):
    """Make a saved model a parrot in a real server's worker."""
    source = inspect.getsource(sys.modules[__name__])
    (folder / "handler.py").write_text(source + _INSTALL)
    return folder

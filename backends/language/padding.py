"""Find out whether texts of different lengths can share a forward pass.

Padding fails, or changes the answer, for a decoder without a pad id or with another than its tokenizer's, for
left padding on absolute positions, and for layers that ignore the attention mask. A trial run finds them.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from backends.errors import is_out_of_memory

_TEXTS = ["a", "a b c", "a b c d e f g h i j k l"]
_TOLERANCE = 2e-3


def is_harmless(run: Callable[[list[str]], Any], rounding: float) -> bool:
    """Whether `run` gives the same numbers for some texts together as for each alone."""
    alone = np.array([run([text])[0] for text in _TEXTS])
    try:
        together = np.array(run(_TEXTS))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reason = f"a padded batch fails ({error})"
    else:
        tolerance = max(_TOLERANCE, rounding) * np.nan_to_num(np.abs(alone).max())
        if np.allclose(together, alone, rtol=0, atol=tolerance, equal_nan=True):
            return True
        reason = "padding changes its answers"
    print(f"Texts are run one at a time: {reason}.", file=sys.stderr)
    return False

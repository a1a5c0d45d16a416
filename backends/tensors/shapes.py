"""Keep to few input shapes, for a provider that compiles the model anew for each."""

from collections.abc import Sequence

from backends.plugins.context import OnnxProvider


def compiles_each_shape(providers: Sequence[OnnxProvider]) -> bool:
    return any(name == "MIGraphXExecutionProvider" for name, _ in providers)


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()

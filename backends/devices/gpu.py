"""What NVIDIA and AMD cards have in common: finding them, giving a worker one, and capping its memory."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from backends.devices import drivers
from backends.devices.drivers import Card
from backends.devices.libraries import Library, OnnxRuntime, Torch
from backends.errors import BundleError, is_out_of_memory
from backends.plugins.base import Device, Placement
from backends.plugins.context import OnnxProvider

_TF32_ROUNDING = 0.01


class Gpu(Device):
    """The base of the GPU devices. A subclass gives one vendor's details in the class attributes.

    The `Catalog` owns the instance. In a worker, it holds the chosen cards and only the main thread uses it.
    """

    own_memory = True
    vendor: str
    nodes: Sequence[str]
    """Device nodes and similar files. At least one exists wherever the kernel has the driver."""
    driver_libraries: Sequence[str]
    driver_functions: Sequence[str]
    variables: Sequence[str]
    """The environment variables that say which cards are visible. The first that is set counts."""
    torch_build: str
    """The attribute of `torch.version` that a build for these cards sets."""
    torch_advice: str
    onnx_advice: str
    strict_by_default = False

    def __init__(self) -> None:
        self._cards: dict[int, Card] = {}
        self._libraries: list[Library] = []

    @abstractmethod
    def onnx_candidates(self, memory_limit: int | None, strict_math: bool) -> list[OnnxProvider]:
        """ONNX Runtime's providers for these cards, best first."""

    def cards(self) -> list[Card]:
        return drivers.cards(self.driver_libraries, self.driver_functions)

    def unsupported_architecture(self, torch: Any, index: int) -> str | None:
        """The card's architecture, if torch is known to have no kernels for it without running one."""
        return None

    def unavailable(self) -> str | None:
        if any(Path(node).exists() for node in self.nodes):
            return None
        return (
            f"no {self.vendor} GPU was found; it needs the {self.vendor} driver (a container must be given "
            f"the GPU) and pip install 'modelbay[{self.name}]'"
        )

    def try_out(self, placement: Placement) -> str | None:
        if not placement.by_name and not {"torch", "onnxruntime"} & {*placement.libraries}:
            return "the model uses neither torch nor onnxruntime"
        saved_variables = {name: os.environ[name] for name in self.variables if name in os.environ}
        try:
            self._select_cards(placement)
            self._libraries = self._open_libraries(placement)
        except Exception as error:
            if is_out_of_memory(error):  # A full card is no reason to move a model to the CPU.
                raise
            # Restore the variables, or the next device would mistake ours for the operator's.
            for name in self.variables:
                os.environ.pop(name, None)
            os.environ.update(saved_variables)
            return str(error)
        return None

    def prepare(self, placement: Placement) -> str:
        if limit := placement.memory_limit:
            smallest = min(self._cards.values(), key=lambda card: card.memory)
            if limit > smallest.memory:
                raise BundleError(
                    f"memory_limit is {_format_size(limit)}, but the {_describe(smallest)} has less; lower it"
                )
            if not self._libraries:
                raise BundleError("on a GPU, memory_limit works only for models on torch or onnxruntime")
        for library in self._libraries:
            library.set_up(limit, self._is_strict(placement))
        self.rounding = 0.0 if self._is_strict(placement) else _TF32_ROUNDING
        self.label = f"{self.name}:{','.join(map(str, self._cards))}"
        self.hardware = ", ".join(dict.fromkeys(map(_describe, self._cards.values())))
        return "cuda:0"  # torch's name for the first card that it sees, AMD's too.

    def synchronize(self) -> None:
        for library in self._libraries:
            library.synchronize()

    def check(self) -> None:
        for library in self._libraries:
            library.check()

    def cached_bytes(self) -> int:
        return sum(library.cached_bytes() for library in self._libraries)

    def peak_bytes(self) -> int:
        return sum(library.peak_bytes() for library in self._libraries)

    def empty_cache(self) -> None:
        for library in self._libraries:
            library.empty_cache()

    def _select_cards(self, placement: Placement) -> None:
        """Choose this worker's card and hide the others. With `device_map` and no index, it gets them all.

        An index counts within the cards that the operator's own variables leave visible.
        """
        variable = next((name for name in self.variables if name in os.environ), None)
        visible = os.environ[variable] if variable else ""
        with_variable = f" with {variable}={visible!r}" if variable else ""
        try:
            cards = self.cards()
        except drivers.DriverError as error:
            raise BundleError(f"the {self.vendor} driver shows no GPU{with_variable} ({error})") from None
        if (placement.index or 0) >= len(cards):
            raise BundleError(
                f"there is no GPU {placement.index or 0}; the driver shows {len(cards)}{with_variable}"
            )
        if placement.index is None and placement.options.get("device_map"):
            self._cards = dict(enumerate(cards))
            return
        index = placement.worker % len(cards) if placement.index is None else placement.index
        self._cards = {index: cards[index]}
        entry = visible.split(",")[index].strip() if visible else str(index)
        os.environ.update(dict.fromkeys(self.variables, entry))

    def _open_libraries(self, placement: Placement) -> list[Library]:
        opened: list[Library] = []
        if "torch" in placement.libraries:
            opened.append(Torch(self, len(self._cards)))
        if "onnxruntime" in placement.libraries:
            candidates = self.onnx_candidates(placement.memory_limit, self._is_strict(placement))
            onnx = OnnxRuntime(candidates, self.onnx_advice)
            opened.append(onnx)
            self.onnx_providers = onnx.providers
        return opened

    def _is_strict(self, placement: Placement) -> bool:
        return self.strict_by_default if placement.strict_math is None else placement.strict_math


def _format_size(count: int) -> str:
    return f"{count / (1 << 30):.4g} GiB"


def _describe(card: Card) -> str:
    return f"{card.name} ({_format_size(card.memory)})"

"""Compiled RKNN models, and the Rockchip NPU that runs them."""

import platform
from dataclasses import dataclass, field
from typing import Literal

from backends.errors import BundleError
from backends.plugins.base import Bundle, Device, Placement, Runtime
from backends.plugins.context import Context
from backends.plugins.hookspecs import hookimpl
from backends.plugins.options import InputOption
from backends.plugins.runner import Runner, TensorOptions


@dataclass(kw_only=True)
class RknnOptions(TensorOptions):
    inputs: dict[str, InputOption] = field(default_factory=dict)
    data_format: Literal["nhwc", "nchw"] | None = None


class Rknn(Runtime):
    name = "rknn"
    modules = ("rknnlite",)
    install = "modelbay[rknn]"
    options = RknnOptions
    priority = -1
    devices = ("rknpu",)

    def unavailable(self) -> str | None:
        missing = super().unavailable()
        if missing and platform.machine() != "aarch64":
            return "RKNN models run only on a Rockchip board (aarch64); there, " + missing
        return missing

    def recognise(self, bundle: Bundle) -> bool:
        return bool(bundle.having(".rknn"))

    def check(self, bundle: Bundle) -> None:
        bundle.pick(".rknn")

    def load(self, bundle: Bundle, context: Context) -> Runner:
        from backends.runtimes.rknn.runner import RknnRunner

        return RknnRunner(bundle.path / bundle.pick(".rknn"), context)


class Npu(Device):
    """A Rockchip NPU. It shares the board's memory, and an index names one of its cores."""

    name = "rknpu"
    priority = -2

    def unavailable(self) -> str | None:
        return Rknn().unavailable()

    def try_out(self, placement: Placement) -> str | None:
        return None if "rknnlite" in placement.libraries else "it runs only RKNN models"

    def prepare(self, placement: Placement) -> str:
        if placement.index not in (None, 0, 1, 2):
            raise BundleError("an NPU's cores are rknpu:0 to rknpu:2")
        return self.name if placement.index is None else f"{self.name}:{placement.index}"


@hookimpl
def modelbay_runtimes() -> list[Runtime]:
    return [Rknn()]


@hookimpl
def modelbay_devices() -> list[Device]:
    return [Npu()]

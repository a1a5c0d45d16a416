"""The CPU: always there, and taken by `device: auto` when nothing else is."""

from backends.errors import BundleError
from backends.plugins.base import Device, Placement
from backends.plugins.hookspecs import hookimpl


class Cpu(Device):
    name = "cpu"
    priority = -1

    def prepare(self, placement: Placement) -> str:
        if placement.index:
            raise BundleError('the cpu device has no index; use "cpu", and `threads` to share the cores')
        return "cpu"


@hookimpl
def modelbay_devices() -> list[Device]:
    return [Cpu()]

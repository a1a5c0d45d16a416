"""Choose a worker's device. Only `device: auto` falls back to another when one cannot be used."""

from backends.errors import OWN_ENVIRONMENT, BundleError
from backends.plugins.base import Device, Placement, Runtime
from backends.plugins.catalog import Catalog, why_unavailable


def check(catalog: Catalog, runtime: Runtime, name: str, *, installed_here: bool = True) -> None:
    """Refuse a runtime or a device that cannot be used. This imports no ML library.

    With `installed_here=False`, what is installed on this machine is not checked.
    """
    if installed_here and (reason := why_unavailable(runtime)):
        raise BundleError(f"the {runtime.name} runtime is not available: {reason}; or use {OWN_ENVIRONMENT}")
    if name == "auto":
        return
    device = catalog.device(name)
    if runtime.devices and name not in runtime.devices:
        raise BundleError(f"{_restriction(runtime)}, not on {name}; set `device: auto`")
    if installed_here and (reason := why_unavailable(device)):
        raise BundleError(f"the {name} device is not available: {reason}")


def choose(catalog: Catalog, runtime: Runtime, name: str, placement: Placement) -> tuple[Device, str]:
    """Return the device to use, and why it was chosen. Call `check` first."""
    if name != "auto":
        device = catalog.device(name)
        if obstacle := device.try_out(placement):
            raise BundleError(f"the {name} device is not available: {obstacle}")
        return device, "asked for by name"
    allowed = runtime.devices
    reasons = [_restriction(runtime)] if allowed else []
    for device in catalog.preferred_devices():
        if allowed and device.name not in allowed:
            continue
        # What to install for absent hardware is no help, so that part is left out.
        absent = (why_unavailable(device) or "").partition(";")[0]
        obstacle = absent or device.try_out(placement)
        if not obstacle:
            return device, f"auto: {', '.join(reasons) or 'the first choice'}"
        reasons.append(f"not {device.name} ({obstacle})")
    raise BundleError(f"no device can run the model: {', '.join(reasons)}")


def _restriction(runtime: Runtime) -> str:
    return f"the {runtime.name} runtime runs only on {' or '.join(runtime.devices)}"

"""Choose a worker's device. Only `auto` may pass one over."""

from backends.errors import BundleError
from backends.plugins.base import Device, Placement, Runtime
from backends.plugins.catalog import Catalog, why_unavailable


def check(catalog: Catalog, runtime: Runtime, name: str, *, installed_here: bool = True) -> None:
    """Refuse what can be seen to fail without an ML library."""
    if installed_here and (reason := why_unavailable(runtime)):
        raise BundleError(f"the {runtime.name} runtime is not available: {reason}")
    if name == "auto":
        return
    device = catalog.device(name)
    if runtime.devices and name not in runtime.devices:
        raise BundleError(f"{_only(runtime)}, not on {name}; set `device: auto`")
    if installed_here and (reason := why_unavailable(device)):
        raise BundleError(f"the {name} device is not available: {reason}")


def choose(catalog: Catalog, runtime: Runtime, name: str, placement: Placement) -> tuple[Device, str]:
    """The device, and why it was taken. Call `check` first."""
    if name != "auto":
        if obstacle := (device := catalog.device(name)).try_out(placement):
            raise BundleError(f"the {name} device is not available: {obstacle}")
        return device, "asked for by name"
    allowed = runtime.devices
    reasons = [_only(runtime)] if allowed else []
    for device in catalog.preferred_devices():
        if allowed and device.name not in allowed:
            continue
        # What to install for absent hardware is no help, so that part is left out.
        absent = (why_unavailable(device) or "").partition(";")[0]
        if not (obstacle := absent or device.try_out(placement)):
            return device, f"auto: {', '.join(reasons) or 'the first choice'}"
        reasons.append(f"not {device.name} ({obstacle})")
    raise BundleError(f"no device can run the model: {', '.join(reasons)}")


def _only(runtime: Runtime) -> str:
    return f"the {runtime.name} runtime runs only on {' or '.join(runtime.devices)}"

"""Find the installed plugins, and the runtime or device that a bundle needs."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

import pluggy

from backends.errors import BundleError, Unrecognised
from backends.plugins import hookspecs
from backends.plugins.base import Bundle, Device, Runtime
from backends.plugins.options import checked_options, checked_settings, unknown


@dataclass(frozen=True)
class Availability:
    name: str
    available: bool
    reason: str | None


class Catalog:
    def __init__(self, entries: Iterable[EntryPoint] | None = None) -> None:
        self._runtimes: dict[str, Runtime] = {}
        self._devices: dict[str, Device] = {}
        self._broken: dict[str, str] = {}
        found = entry_points(group="modelbay") if entries is None else entries
        # Built-ins first, so that a plugin that reuses a name is the one reported.
        for entry in sorted(found, key=lambda each: (not each.module.startswith("backends."), each.name)):
            try:
                self._register(entry)
            except (Exception, SystemExit) as error:
                self._broken[entry.name] = f"the plugin {entry.value} is broken: {error!r}"

    def _register(self, entry: EntryPoint) -> None:
        # A manager for each, because pluggy stops at the first plugin that raises.
        manager = pluggy.PluginManager("modelbay")
        manager.add_hookspecs(hookspecs)
        manager.register(entry.load(), entry.name)
        manager.check_pending()
        runtimes = _by_name(manager.hook.modelbay_runtimes(), Runtime, self._runtimes)
        devices = _by_name(manager.hook.modelbay_devices(), Device, self._devices)
        self._runtimes |= runtimes
        self._devices |= devices

    def runtimes(self) -> list[Availability]:
        """Broken plugins are listed here too: nothing says what they would have provided."""
        broken = [Availability(name, False, reason) for name, reason in self._broken.items()]
        return [*map(_availability, self._runtimes.values()), *broken]

    def devices(self) -> list[Availability]:
        return [*map(_availability, self._devices.values())]

    def runtime(self, impl: str) -> Runtime:
        name, dot, variant = impl.partition(".")
        for runtime in self._runtimes.values():
            if name == runtime.name or name in runtime.aliases:
                if dot and variant not in runtime.variants:
                    raise BundleError(unknown(f"{runtime.name} variant", variant, runtime.variants))
                return runtime
        raise BundleError(self._broken.get(name) or unknown("impl", name, self._runtimes))

    def device(self, name: str) -> Device:
        if name not in self._devices:
            raise BundleError(
                self._broken.get(name)
                or f'unknown device "{name}"; choose from: auto, {", ".join(self._devices)}'
            )
        return self._devices[name]

    def checked_settings(self, given: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """The server's `runtimes` setting, by each runtime's own name."""
        runtimes = {name: self.runtime(name) for name in given}
        return {runtime.name: checked_settings(runtime, given[name]) for name, runtime in runtimes.items()}

    def preferred_devices(self) -> list[Device]:
        return sorted(self._devices.values(), key=lambda device: -device.priority)

    def identify(
        self, path: Path, files: Collection[str], impl: str, options: dict[str, Any]
    ) -> tuple[str, tuple[str, ...]]:
        """Check a bundle at import. Gives its `impl` without aliases, and the labels that its files name."""
        impl = impl or self._recognise(Bundle(path=path, files=sorted(files), options=options))
        runtime = self.runtime(impl)
        bundle = Bundle(path=path, files=sorted(files), options=checked_options(runtime, options))
        runtime.check(bundle)
        return runtime.name + "".join(impl.partition(".")[1:]), tuple(runtime.labels(bundle))

    def _recognise(self, bundle: Bundle) -> str:
        claims, faults = [], []
        for name, runtime in self._runtimes.items():
            try:
                claims += [name] if runtime.recognise(bundle) else []
            except BundleError:
                raise
            except Exception as error:  # One faulty plugin must not block the others' bundles.
                faults.append(f" (The {name} plugin failed: {error!r})")
        highest = max((self._runtimes[name].priority for name in claims), default=0)
        claims = [name for name in claims if self._runtimes[name].priority == highest]
        if len(claims) > 1:
            raise BundleError(f"the files suit {' and '.join(claims)}; choose one with `impl:` in model.yaml")
        if not claims:
            if bundle.having("config.pbtxt", "mar-inf/manifest.json"):
                faults.append(" (docs/porting.md says how a model for Triton or TorchServe is ported.)")
            listed = ", ".join(bundle.files[:8]) + (", ..." if len(bundle.files) > 8 else "")
            raise Unrecognised(
                f"no runtime recognises the files ({listed or 'none'}); send a tar or zip archive, a model "
                "file such as .onnx or .pt2, a Hugging Face folder with its weights, or a handler.py with "
                "`class Model`, which `modelbay init` can draft" + "".join(faults)
            )
        return claims[0]


def _by_name(results: list[Iterable[Any]], kind: type[Any], taken: Collection[str]) -> dict[str, Any]:
    provided = [each for result in results for each in result]
    for each in provided:
        if not isinstance(each, kind):
            raise TypeError(f"{each!r} is not an instance of modelbay.{kind.__name__}")
        if each.name in taken:
            raise ValueError(f'another plugin already provides "{each.name}"')
    return {each.name: each for each in provided}


def why_unavailable(provider: Runtime | Device) -> str | None:
    try:
        return provider.unavailable()
    except Exception as error:
        return repr(error)


def _availability(provider: Runtime | Device) -> Availability:
    reason = why_unavailable(provider)
    return Availability(provider.name, reason is None, reason)

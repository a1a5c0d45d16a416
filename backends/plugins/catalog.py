"""Find the installed plugins, and the runtime or device that a bundle needs."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

import pluggy

from backends.errors import BundleError, Unrecognised
from backends.plugins import hookspecs
from backends.plugins.base import Bundle, Device, ImportDefaults, Runtime
from backends.plugins.metric import Metric
from backends.plugins.options import checked_options, checked_settings, unknown


@dataclass(frozen=True)
class Availability:
    """Whether a runtime or a device can be used on this machine, and if not, why."""

    name: str
    available: bool
    reason: str | None


class Catalog:
    """The runtimes, devices and metrics of the installed plugins, by name.

    The server and each worker build their own. Its tables never change, so any thread may read
    them. A plugin that fails to load is recorded as broken, and does not affect the others.
    """

    def __init__(self, entries: Iterable[EntryPoint] | None = None) -> None:
        self._runtimes: dict[str, Runtime] = {}
        self._devices: dict[str, Device] = {}
        self._metrics: dict[str, Metric] = {}
        self._broken: dict[str, str] = {}
        found = entry_points(group="modelbay") if entries is None else entries
        # Built-ins first, so that a plugin that reuses a name is the one reported.
        for entry in sorted(found, key=lambda entry: (not entry.module.startswith("backends."), entry.name)):
            try:
                self._register(entry)
            except (Exception, SystemExit) as error:
                self._broken[entry.name] = f"the plugin {entry.value} is broken: {error!r}"

    def _register(self, entry: EntryPoint) -> None:
        # One manager per plugin, because pluggy stops at the first plugin that raises.
        manager = pluggy.PluginManager("modelbay")
        manager.add_hookspecs(hookspecs)
        manager.register(entry.load(), entry.name)
        manager.check_pending()
        runtimes = _by_name(manager.hook.modelbay_runtimes(), Runtime, self._runtimes)
        devices = _by_name(manager.hook.modelbay_devices(), Device, self._devices)
        metrics = _by_name(manager.hook.modelbay_metrics(), Metric, self._metrics)
        self._runtimes |= runtimes
        self._devices |= devices
        self._metrics |= metrics

    def runtimes(self) -> list[Availability]:
        """List the runtimes, and the broken plugins too, as nothing says what those would have provided."""
        broken = [Availability(name, False, reason) for name, reason in self._broken.items()]
        return [*map(_availability, self._runtimes.values()), *broken]

    def devices(self) -> list[Availability]:
        return [*map(_availability, self._devices.values())]

    def metrics(self) -> Mapping[str, Metric]:
        return self._metrics

    def runtime(self, impl: str) -> Runtime:
        """Find the runtime for `name` or `name.variant`, where the name may be an alias."""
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
        """Validate the server's `runtimes` setting. The result is keyed by runtime name, not by alias."""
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
        _, dot, variant = impl.partition(".")
        return runtime.name + dot + variant, tuple(runtime.labels(bundle))

    def import_defaults(
        self, path: Path, files: Collection[str], impl: str, options: dict[str, Any]
    ) -> ImportDefaults:
        """What an identified bundle's files suggest."""
        runtime = self.runtime(impl)
        bundle = Bundle(path=path, files=sorted(files), options=checked_options(runtime, options))
        return runtime.import_defaults(bundle)

    def _recognise(self, bundle: Bundle) -> str:
        """Name the runtime for a bundle without `impl`. Raises if none fits, or if several tie."""
        priorities = {}
        notes = []
        for name, runtime in self._runtimes.items():
            try:
                if runtime.recognise(bundle):
                    priorities[name] = runtime.priority_for(bundle)
            except BundleError:
                raise
            except Exception as error:  # One faulty plugin must not block the others' bundles.
                notes.append(f" (The {name} plugin failed: {error!r})")
        highest = max(priorities.values(), default=0)
        matches = [name for name, priority in priorities.items() if priority == highest]
        if len(matches) > 1:
            raise BundleError(
                f"the files suit {' and '.join(matches)}; choose one with `impl:` in model.yaml"
            )
        if not matches:
            listed = ", ".join(bundle.files[:8])
            if len(bundle.files) > 8:
                listed += ", ..."
            raise Unrecognised(
                f"no runtime recognises the files ({listed or 'none'}); send a tar or zip archive, a model "
                "file such as .onnx or .pt2, a Hugging Face folder with its weights, or a handler.py with "
                "`class Model`, which `modelbay init` can draft" + "".join(notes)
            )
        return matches[0]


def _by_name(results: list[Iterable[Any]], kind: type[Any], taken: Collection[str]) -> dict[str, Any]:
    """Index what a plugin's hooks returned by name. Refuses a wrong type, or a name that is taken."""
    provided = [provider for result in results for provider in result]
    for provider in provided:
        if not isinstance(provider, kind):
            raise TypeError(f"{provider!r} is not an instance of modelbay.{kind.__name__}")
        if provider.name in taken:
            raise ValueError(f'another plugin already provides "{provider.name}"')
    return {provider.name: provider for provider in provided}


def why_unavailable(provider: Runtime | Device) -> str | None:
    try:
        return provider.unavailable()
    except Exception as error:
        return repr(error)


def _availability(provider: Runtime | Device) -> Availability:
    reason = why_unavailable(provider)
    return Availability(provider.name, reason is None, reason)

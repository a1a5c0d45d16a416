"""What becomes of the keys that TorchServe's server reads from a model config. Others are the handler's."""

from typing import Any

from backends.errors import BundleError
from backends.runtimes.torchserve.archive import MANIFEST, Archive

_COUNTS = ("minWorkers", "maxWorkers", "batchSize", "responseTimeout", "startupTimeout", "jobQueueSize")
_IGNORED = (
    *("maxBatchDelay", "clientTimeoutInMills", "maxRetryTimeoutInSec", "deviceIds", "useVenv"),
    *("useJobTicket", "parallelLevel", "maxNumSequence", "maxSequenceJobQueueSize"),
    *("sequenceMaxIdleMSec", "sequenceTimeoutMSec"),
)
_ONE_PROCESS = "a model runs in one process; remove the key if the handler can do that"
_NOT_SERVED = {
    "sequenceBatching": "requests are not kept in sequences; have clients send the state with each one",
    "asyncCommunication": "handlers are called one batch at a time; import a language model's own folder",
    "parallelType": _ONE_PROCESS,
    "torchrun": _ONE_PROCESS,
}
_DEFAULT_RESPONSE_SECONDS = 120
_BUILD_SECONDS = 600
_MAX_SECONDS = 2 * 24 * 3600


def refuse_unserved(archive: Archive) -> None:
    runtime = str(archive.manifest.get("runtime") or "python")
    if not runtime.lower().startswith("python"):
        raise BundleError(
            f'the runtime "{runtime[:50]}" in {MANIFEST} is not served: only Python handlers are, not '
            "C++ ones (LSP); make the archive with a Python handler, or import the model file alone"
        )
    for key, reason in _NOT_SERVED.items():
        value = archive.config.get(key)
        if value and value not in ("none", "None", "NONE"):
            raise BundleError(f'`{key}` in "{archive.config_file}" is not served: {reason}')


def batch_size(archive: Archive) -> int:
    return _count(archive, "batchSize") or 1


def backend_settings(archive: Archive) -> dict[str, Any]:
    response_seconds = min(_count(archive, "responseTimeout") or _DEFAULT_RESPONSE_SECONDS, _MAX_SECONDS)
    settings: dict[str, Any] = {
        "max_batch_size": batch_size(archive),
        # TorchServe's limit is on the worker alone. `timeout` covers the queue and a retry too.
        "worker_timeout": response_seconds,
        "timeout": 3 * response_seconds,
    }
    if workers := _count(archive, "minWorkers"):
        settings["workers"] = workers
    if max_workers := _count(archive, "maxWorkers"):
        settings["max_workers"] = max(max_workers, workers or 1)
    if queue_size := _count(archive, "jobQueueSize"):
        settings["max_queue"] = queue_size
    if startup_seconds := _count(archive, "startupTimeout"):
        build_seconds = _BUILD_SECONDS if archive.requirements_file else 0
        settings["load_timeout"] = min(startup_seconds, _MAX_SECONDS) + build_seconds
    if archive.config.get("deviceType") in ("cpu", "CPU"):
        settings["device"] = "cpu"
    if archive.requirements_file:
        settings["environment"] = "bundle"
    return settings


def warnings_about(archive: Archive) -> list[str]:
    ignored = [key for key in _IGNORED if key in archive.config]
    ignored += [
        f"{key} (not a whole number from 1 up)"
        for key in _COUNTS
        if key in archive.config and not _count(archive, key)
    ]
    return [f'these keys of "{archive.config_file}" are ignored: {", ".join(ignored)}'] if ignored else []


def _count(archive: Archive, key: str) -> int | None:
    """Like TorchServe, this passes over a value of the wrong kind."""
    value = archive.config.get(key)
    return value if type(value) is int and value > 0 else None

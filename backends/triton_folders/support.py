"""Which parts of a Triton config are refused, which are ignored, and which become backend settings."""

from collections.abc import Collection
from typing import Any

from backends.errors import BundleError
from backends.triton_folders import layout
from backends.triton_folders.config import Config, allowed_versions, served_version

NO_TENSORRT = "TensorRT engines are not served; export the model to ONNX, and import that"
_IGNORED_SECTIONS = (
    *("model_warmup", "cc_model_filenames", "metric_tags", "model_operations", "model_metrics"),
    "runtime",
)
_OPTIMIZATION_DEFAULTS = ("PRIORITY_DEFAULT", {"enable": True})
_MAX_WORKERS = 256
_MAX_BATCH_SIZE = 65_536
_MAX_QUEUE = 1_000_000


def refuse_unsupported(config: Config | None, files: Collection[str]) -> None:
    """Raise a `BundleError` that names what cannot be served, if the folder needs any such thing."""
    if config is None:
        version = served_version(None, files)
        models = [file for file in files if file.startswith(f"{version}/model.")]
        if version is not None and models == [f"{version}/model.plan"]:
            raise BundleError(f'"{models[0]}": {NO_TENSORRT}')
        return
    if reason := _unsupported_kind(config, files) or unsupported_feature(config) or _mistake(config):
        raise BundleError(f"{layout.CONFIG}: {reason}")
    if not (present := layout.versions(files)):
        raise BundleError(
            f"there is no version folder with a model in it beside {layout.CONFIG}; put the model in "
            f"1/{config['default_model_filename']}"
        )
    if not allowed_versions(config, files):
        raise BundleError(
            f"{layout.CONFIG}: version_policy allows none of the versions that are there "
            f"({_listed(present)}); change it, or add the version"
        )


def _unsupported_kind(config: Config, files: Collection[str]) -> str | None:
    backend = config["backend"] or config["platform"]
    if config["platform"] == "ensemble" or "ensemble_scheduling" in config:
        return (
            "ensembles are not served; serve each step's model and call them in turn, or join the steps in "
            "one Python model"
        )
    has_engine = any(file.endswith("/model.plan") for file in files)
    if backend.startswith("tensorrt") or (not backend and has_engine):
        return NO_TENSORRT
    if backend and backend not in layout.MODEL_FILES:
        return f'the backend "{backend}" is not served; those that are: {", ".join(layout.MODEL_FILES)}'
    return None


def unsupported_feature(config: Config) -> str | None:
    """Why a model would answer otherwise here than on Triton, if its config asks for such a thing."""
    if "sequence_batching" in config:
        return (
            "sequence_batching is not served, as any worker may get any request; pass the state in inputs "
            "and outputs"
        )
    for key in ("batch_input", "batch_output"):
        if config[key]:
            return f"{key} is not served; let the client send or receive that tensor, and remove {key}"
    if agents := config.get("model_repository_agents", {}).get("agents"):
        return (
            f'model_repository_agents are not run ("{agents[0]["name"]}"); import the files as the agent '
            "would leave them, and remove that section"
        )
    for tensor in (*config["input"], *config["output"]):
        if tensor["is_shape_tensor"]:
            return f'"{tensor["name"]}" has is_shape_tensor, which only TensorRT reads; remove it'
    return None


def _mistake(config: Config) -> str | None:
    """What Triton itself would refuse the config for."""
    if config["max_batch_size"] < 0:
        return "max_batch_size is negative; use 0 for a model without a batch axis"
    for kind in ("input", "output"):
        names = [tensor["name"] for tensor in config[kind]]
        for tensor in config[kind]:
            if not tensor["name"]:
                return f"an {kind} has no name; give it one"
            if names.count(tensor["name"]) > 1:
                return f'there are two {kind}s named "{tensor["name"]}"; remove or rename one'
            dims = tensor["dims"]
            shape = tensor.get("reshape", {}).get("shape", dims)
            if any(size < 1 and size != -1 for size in (*dims, *shape)):
                return f'the {kind} "{tensor["name"]}" has a size below 1; use -1 for an axis of any size'
            if dims and _fixed_runs(dims) != _fixed_runs(shape):
                return (
                    f'the {kind} "{tensor["name"]}" has dims {dims}, which cannot be reshaped to {shape}; '
                    "give both the same number of elements"
                )
    return None


def _fixed_runs(sizes: list[int]) -> list[int]:
    """The number of elements before, between and after the axes of any size."""
    runs = [1]
    for size in sizes:
        if size == -1:
            runs.append(1)
        else:
            runs[-1] *= size
    return runs


def warnings(config: Config | None, files: Collection[str], also_ignored: Collection[str] = ()) -> list[str]:
    """Say what Triton would do with this folder and modelbay does not. A runtime adds `also_ignored`."""
    if config is None:
        return []
    found = []
    if ignored := [*_ignored(config), *also_ignored]:
        found.append(f"{layout.CONFIG} has settings that are ignored: {', '.join(ignored)}")
    allowed = allowed_versions(config, files)
    if len(allowed) > 1:
        found.append(
            f"only version {allowed[-1]} is served, where Triton would also serve {_listed(allowed[:-1])}; "
            "import a folder for each version that is needed"
        )
    return found


def _ignored(config: Config) -> list[str]:
    ignored = [key for key in _IGNORED_SECTIONS if config.get(key)]
    if config.get("response_cache", {}).get("enable"):
        ignored.append("response_cache")
    for key, value in config["optimization"].items():
        if value and value not in _OPTIMIZATION_DEFAULTS:
            ignored.append(f"optimization.{key}")
    for key in ("gpus", "secondary_devices", "profile", "passive", "host_policy", "rate_limiter"):
        if any(group.get(key) for group in config["instance_group"]):
            ignored.append(f"instance_group.{key}")
    for key, value in config.get("dynamic_batching", {}).items():
        if key == "default_queue_policy":
            timeouts = ("default_timeout_microseconds", "allow_timeout_override")
            ignored += [f"dynamic_batching.{key}.{name}" for name in timeouts if value[name]]
        elif value and value != [config["max_batch_size"]]:
            ignored.append(f"dynamic_batching.{key}")
    return ignored


def default_settings(config: Config | None) -> dict[str, Any]:
    """The backend settings that have a plain counterpart in the config."""
    if config is None:
        return {}
    settings: dict[str, Any] = {}
    groups = [group for group in config["instance_group"] if not group["passive"]]
    if (workers := sum(group["count"] for group in groups)) > 1:
        settings["workers"] = min(workers, _MAX_WORKERS)
    if {group["kind"] for group in groups} == {"KIND_CPU"}:
        settings["device"] = "cpu"
    if config["max_batch_size"] > 0:
        settings["max_batch_size"] = min(config["max_batch_size"], _MAX_BATCH_SIZE)
    if size := config.get("dynamic_batching", {}).get("default_queue_policy", {}).get("max_queue_size"):
        settings["max_queue"] = min(size, _MAX_QUEUE)
    return settings


def _listed(versions: list[int]) -> str:
    return ", ".join(map(str, versions))

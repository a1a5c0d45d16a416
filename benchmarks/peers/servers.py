"""How each server starts. Peers run without access logs or metrics; modelbay keeps its defaults."""

import json
import os
import shutil
import sys
import sysconfig
from contextlib import closing
from pathlib import Path
from typing import Any

from modelbay import Client

from . import weights
from .environments import installed, llama_server, run
from .stage import HOST, Stage, free_port

MODELS = Path(__file__).resolve().with_name("models")


def modelbay(
    stage: Stage, source: str | Path, ids: tuple[str, ...] = ("model",), token: str = "", **settings: Any
) -> None:
    command = Path(sys.executable).with_name("modelbay")
    stage.launch(
        command,
        "serve",
        "--port",
        stage.port,
        "--storage",
        "storage",
        ready="/health/ready",
        MODELBAY_TOKEN=token,
    )
    with closing(Client(stage.url, token)) as client:
        name = client.import_model(source)["name"]
        for backend_id in ids:
            client.start(backend_id, name, device="cpu", **settings)


def modelbay_as_triton(stage: Stage, model: str, tensors: str, *, instances: int, batch: int) -> None:
    """Serves Triton's own repository, with gRPC."""
    _write_repository(stage, model, tensors, instances, batch)
    stage.launch(
        *(Path(sys.executable).with_name("modelbay"), "serve", "models", "--storage", "storage"),
        *("--port", stage.port, "--grpc-port", stage.grpc_port),
        ready="/health/ready",
    )


def _write_repository(stage: Stage, model: str, tensors: str, instances: int, batch: int) -> None:
    stage.write("models/model/1/model.py", (MODELS / model).read_text())
    stage.write(
        "models/model/config.pbtxt",
        f'backend: "python" max_batch_size: {batch} {"dynamic_batching {}" if batch > 1 else ""}\n'
        f"instance_group {{ count: {instances} kind: KIND_CPU }}\n{tensors}",
    )


def triton(
    stage: Stage,
    model: str,
    tensors: str,
    *,
    instances: int,
    batch: int,
    threads: int,
    speaks_grpc: bool = False,
) -> None:
    version = sysconfig.get_python_version()
    packages = installed("triton") / f"lib/python{version}/site-packages"
    home = packages / "pytriton/tritonserver"
    stub = Path("triton_python_backend_stub")
    if not (home / "backends/python" / stub).exists():
        shutil.copy(home / "python_backend_stubs" / version / stub, home / "backends/python")
    _write_repository(stage, model, tensors, instances, batch)
    stage.launch(
        home / "bin/tritonserver",
        *("--model-repository=models", f"--backend-directory={home / 'backends'}"),
        *(f"--http-address={HOST}", f"--http-port={stage.port}", f"--http-thread-count={threads}"),
        *(f"--allow-grpc={speaks_grpc}", f"--grpc-address={HOST}", f"--grpc-port={stage.grpc_port}"),
        *("--allow-metrics=false", "--exit-timeout-secs=1"),
        ready="/v2/models/model/ready",
        LD_LIBRARY_PATH=f"{sysconfig.get_config_var('LIBDIR')}:{packages / 'nvidia_pytriton.libs'}",
        # The stub takes its packages from the first Python on the PATH, and NumPy 2 breaks its outputs.
        PATH=f"{installed('triton') / 'bin'}:{os.environ['PATH']}",
    )


def mosec(stage: Stage, *, workers: int, batch: int, wait_ms: int) -> None:
    stage.launch(
        *(installed("mosec") / "bin/python", MODELS / "mosec_double.py"),
        *("--address", HOST, "--port", stage.port, "--log-level", "error"),
        ready="/",
        SETTINGS=json.dumps({"num": workers, "max_batch_size": batch, "max_wait_time": wait_ms}),
    )


def litserve(stage: Stage, **settings: float) -> None:
    command = (installed("litserve") / "bin/python", MODELS / "litserve_double.py")
    stage.launch(
        *command, ready="/health", SETTINGS=json.dumps(settings | {"host": HOST, "port": stage.port})
    )


def mlserver(stage: Stage, **settings: int) -> None:
    stage.write("double.py", (MODELS / "mlserver_double.py").read_text())
    _mlserver(stage, "mlserver", {"implementation": "double.Double"}, **settings)


def mlserver_xgboost(stage: Stage, file: Path, **settings: int) -> None:
    model = {"implementation": "mlserver_xgboost.XGBoostModel", "parameters": {"uri": str(file)}}
    # For so few rows, XGBoost's further threads would only spin, on the cores that the server needs.
    _mlserver(stage, "mlserver-xgboost", model, {"OMP_NUM_THREADS": "1"}, **settings)


def _mlserver(
    stage: Stage,
    environment: str,
    model: dict[str, Any],
    variables: dict[str, str] | None = None,
    *,
    workers: int,
    batch: int,
    wait_ms: int,
) -> None:
    server = {"host": HOST, "http_port": stage.port, "grpc_port": free_port(), "parallel_workers": workers}
    quiet = {"debug": False, "metrics_endpoint": None, "gzip_enabled": False}
    batching = {"max_batch_size": batch, "max_batch_time": wait_ms / 1000}
    stage.write("settings.json", json.dumps(server | quiet))
    stage.write("model-settings.json", json.dumps({"name": "model"} | model | batching))
    command = installed(environment) / "bin/mlserver"
    stage.launch(command, "start", ".", ready="/v2/models/model/ready", **variables or {})


def torchserve(
    stage: Stage, handler: str, *files: str | Path, workers: int, batch: int, wait_ms: int
) -> None:
    """`files` are further arguments of the archiver."""
    tools = installed("torchserve") / "bin"
    model = f"minWorkers: {workers}\nmaxWorkers: {workers}\nbatchSize: {batch}\nmaxBatchDelay: {wait_ms}\n"
    run(
        *(tools / "torch-model-archiver", "--model-name=model", "--version=1", "--export-path", stage.folder),
        *("--handler", MODELS / handler, "--config-file", stage.write("model.yaml", model), *files),
    )
    properties = {
        "inference_address": stage.url,
        "management_address": f"http://{HOST}:{free_port()}",
        "metrics_address": f"http://{HOST}:{free_port()}",
        "grpc_inference_address": HOST,
        "grpc_inference_port": free_port(),
        "grpc_management_address": HOST,
        "grpc_management_port": free_port(),
        "enable_metrics_api": "false",
        "disable_system_metrics": "true",
    }
    stage.write("config.properties", "".join(f"{key}={value}\n" for key, value in properties.items()))
    stage.write("log4j2.xml", '<Configuration><Loggers><Root level="error"/></Loggers></Configuration>')
    stage.launch(
        *(tools / "torchserve", "--start", "--foreground", "--no-config-snapshots", "--disable-token-auth"),
        *(
            "--ts-config=config.properties",
            "--log-config=log4j2.xml",
            "--model-store=.",
            "--models=model.mar",
        ),
        ready="/ping",
        TEMP=str(stage.folder),
        OMP_NUM_THREADS=str(max(1, len(os.sched_getaffinity(0)) // workers)),
    )


def infinity(stage: Stage, *, engine: str, batch: int) -> None:
    if engine == "optimum":
        weights.copy_minilm_onnx(stage.folder)
    # The optimum engine finds a local graph only in its working directory.
    model = "." if engine == "optimum" else weights.downloaded(weights.MINILM)
    stage.launch(
        *(installed("infinity") / "bin/infinity_emb", "v2", "--model-id", model, "--served-model-name=model"),
        *(
            "--engine",
            engine,
            "--batch-size",
            batch,
            "--device=cpu",
            "--dtype=float32",
            "--pooling-method=mean",
        ),
        *("--no-bettertransformer", "--no-vector-disk-cache", "--no-model-warmup", "--log-level=warning"),
        *("--host", HOST, "--port", stage.port, "--url-prefix=/v1"),
        ready="/health",
        HF_HUB_CACHE=str(stage.folder / "cache"),  # Or it would reuse any graph that it has optimised before.
    )
    if "Optimization failed" in stage.log.read_text():
        stage.remark = "its graph optimiser failed, so it serves the unoptimised float32 graph"


def llama(stage: Stage, *, kind: str, parallel: int, cache_type: str) -> None:
    stage.launch(
        *(llama_server(), "--model", weights.smol_gguf(kind), "--offline", "--no-webui"),
        *("--parallel", parallel, "--ctx-size", 256 * parallel, "--threads", len(os.sched_getaffinity(0))),
        *("--flash-attn", "on", "--cache-type-k", cache_type, "--cache-type-v", cache_type, "--kv-unified"),
        *("--no-cache-prompt", "--cache-ram", 0, "--log-verbosity", 1, "--host", HOST, "--port", stage.port),
        ready="/health",
    )

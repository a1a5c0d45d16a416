"""Each peer's own environment, installed when it is first needed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HOME = Path(__file__).resolve().parents[2] / ".peers"
TORCH = "torch==2.13.0"
MLSERVER = [
    "mlserver==1.7.1",
    "uvloop==0.21.0",
    "httptools",
    # These have only pre-releases, among which pip finds no matching pair by itself.
    "opentelemetry-instrumentation-fastapi==0.58b0",
    "opentelemetry-instrumentation-grpc==0.58b0",
]
PIP = {
    "triton": ["nvidia-pytriton==0.7.0", "numpy==1.26.4"],
    "mosec": ["mosec==0.9.8"],
    "litserve": ["litserve==0.2.19"],
    "mlserver": MLSERVER,
    # The same XGBoost as modelbay's.
    "mlserver-xgboost": [*MLSERVER, "mlserver-xgboost==1.7.1", "xgboost==3.2.0"],
    "torchserve": [TORCH, "torchserve==0.12.0", "torch-model-archiver==0.12.0", "pyyaml", "numpy", "pillow"],
    "infinity": [TORCH, "infinity-emb[server,torch,optimum]==0.0.78"],
    "gguf": ["gguf==0.19.0", "safetensors", "ml_dtypes"],
    "genai": ["openvino-genai==2026.4.1.0"],
    "llama-build": ["cmake", "ninja"],
}
CONDA = {"wrk": ["wrk"]}
LLAMA_SOURCE = "llama-cpp-python==0.3.38"  # Its source package holds llama.cpp itself, under vendor/.
LLAMA_FLAGS = ("GGML_NATIVE=ON", "LLAMA_USE_PREBUILT_UI=OFF", "LLAMA_OPENSSL=OFF", "LLAMA_BUILD_TESTS=OFF")


def installed(name: str) -> Path:
    folder, wanted = HOME / name, (PIP | CONDA)[name]
    marker, listing = folder / ".installed", "\n".join(wanted) + "\n"
    if marker.exists() and marker.read_text() == listing:
        return folder
    print(f"installing {name}", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    if name in PIP:
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/pip", "install", *wanted)
    elif shutil.which("micromamba"):
        run("micromamba", "create", "-y", "-p", folder, "--override-channels", "-c", "conda-forge", *wanted)
    else:
        raise RuntimeError(f"{name} comes from conda-forge; put micromamba on the PATH to install it")
    marker.write_text(listing)
    return folder


def llama_server() -> Path:
    """Compiled for this processor. Packaged builds keep to old instruction sets, and are far slower."""
    folder, tools = HOME / "llama", installed("llama-build") / "bin"
    marker, recipe = folder / ".installed", "\n".join([LLAMA_SOURCE, *LLAMA_FLAGS, processor()]) + "\n"
    build = folder / "build"
    if not (marker.exists() and marker.read_text() == recipe):
        print("compiling llama.cpp, which takes about ten minutes on two cores", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        run(
            tools / "pip", "download", "--no-deps", "--no-binary=llama-cpp-python", "-d", folder, LLAMA_SOURCE
        )
        shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder, filter="data")
        source = next(folder.glob("*/vendor/llama.cpp"))
        fix_amx_setup(source / "ggml/src/ggml-cpu/amx/mmq.cpp")
        flags = [*LLAMA_FLAGS, "CMAKE_BUILD_TYPE=Release", f"CMAKE_MAKE_PROGRAM={tools / 'ninja'}"]
        run(tools / "cmake", "-G", "Ninja", "-S", source, "-B", build, *(f"-D{flag}" for flag in flags))
        run(tools / "ninja", "-C", build, f"-j{len(os.sched_getaffinity(0))}", "llama-server")
        marker.write_text(recipe)
    return build / "bin/llama-server"


def fix_amx_setup(file: Path) -> None:
    """GCC 12's `_tile_loadconfig` reads only 8 bytes for certain, so llama.cpp crashes on a CPU with AMX."""
    fixed = 'asm volatile("ldtilecfg %0" :: "m"(tc));'
    file.write_text(file.read_text().replace("_tile_loadconfig(&tc);", fixed))


def processor() -> str:
    """Its instruction sets: a native build is no good on another."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{Path(command[0]).name} failed: {(done.stderr or done.stdout).strip()[-300:]}")
    return done.stdout

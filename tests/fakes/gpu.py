"""A GPU driver with four cards of 16 GiB, as a real shared library, and a torch to go with it."""

import shutil
import subprocess
from pathlib import Path

import pytest

DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int shown[4] = {0, 1, 2, 3}, count = 4;

static int start(char *listed) {
    if (listed) count = 0;
    for (char *entry = listed ? strtok(listed, ",") : 0; entry && atoi(entry) >= 0; entry = strtok(0, ","))
        shown[count++] = atoi(strncmp(entry, "GPU-", 4) ? entry : entry + 4);
    return count ? 0 : 100;
}
int cuInit(unsigned flags) { return start(getenv("CUDA_VISIBLE_DEVICES")); }
int hipInit(unsigned flags) { return start(getenv("HIP_VISIBLE_DEVICES") ?: getenv("CUDA_VISIBLE_DEVICES")); }

#define CALLS(prefix, counter, memory) \
    int counter(int *result) { *result = count; return 0; } \
    int prefix##DeviceGet(int *card, int index) { *card = shown[index]; return 0; } \
    int prefix##DeviceGetName(char *name, int n, int card) { snprintf(name, n, "Card %d", card); return 0; } \
    int memory(size_t *bytes, int card) { *bytes = (size_t)16 << 30; return 0; }
CALLS(cu, cuDeviceGetCount, cuDeviceTotalMem_v2)
CALLS(hip, hipGetDeviceCount, hipDeviceTotalMem)
"""

PRESENT = """
from backends.devices.cuda import Cuda
from backends.devices.rocm import Rocm
Cuda.nodes, Rocm.nodes = ["/"], []
"""


IN_WORKERS = """
import sys
if "serving.worker" in sys.orig_argv:
    import pretend_gpu
    pretend_gpu.install()
"""


def install(folder, *, real_torch=False):
    """Gives the variables under which a server finds NVIDIA cards.

    Its workers get a fake of torch's device API, or else the real torch on a pretend GPU.
    """
    if not shutil.which("cc"):
        pytest.skip("the fake GPU driver needs a C compiler")
    (folder / "driver.c").write_text(DRIVER)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libcuda.so.1", "driver.c"], cwd=folder, check=True)
    if real_torch:
        shutil.copy(Path(__file__).with_name("pretend_gpu.py"), folder)
        (folder / "sitecustomize.py").write_text(PRESENT + IN_WORKERS)
    else:
        shutil.copy(Path(__file__).with_name("gpu_torch.py"), folder / "torch.py")
        (folder / "sitecustomize.py").write_text(PRESENT)
    return {"PYTHONPATH": str(folder), "LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "2,3"}

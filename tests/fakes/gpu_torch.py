"""torch's device API over two make-believe cards, with a caching allocator. Imported as `torch`."""

import os
from types import SimpleNamespace

__version__ = "0.0+fake"
TOTAL = 16 << 30

version = SimpleNamespace(cuda="13.0", hip=None)
backends = SimpleNamespace(
    cuda=SimpleNamespace(matmul=SimpleNamespace(allow_tf32=False)),
    cudnn=SimpleNamespace(allow_tf32=True),
    mha=SimpleNamespace(
        get_fastpath_enabled=lambda: state.fastpath,
        set_fastpath_enabled=lambda on: setattr(state, "fastpath", on),
    ),
)
state = SimpleNamespace(
    allocated=0, peak=0, reserved=0, fractions={}, fault=None, fastpath=True, visible=None
)
uint8 = "uint8"


class OutOfMemoryError(RuntimeError):
    pass


def _start():
    """Like the driver, it reads the variable once."""
    state.visible = state.visible or os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    if state.fault:
        raise RuntimeError(state.fault)


class Tensor:
    def __init__(self, size):
        self.size = 0
        _start()
        if state.allocated + size > TOTAL * state.fractions.get(0, 1):
            raise OutOfMemoryError("Tried to allocate too much. Process 4242 has the rest")
        self.size = size
        state.allocated += size
        state.peak = max(state.peak, state.allocated)
        state.reserved = max(state.reserved, state.allocated)

    def __del__(self):
        state.allocated -= self.size

    def __add__(self, other):
        return self

    def __getitem__(self, index):
        state.fault = "CUDA error: device-side assert triggered"  # It shows at the next call.
        return self

    def item(self):
        return 2.0


def empty(size, dtype=None, device=None):
    return Tensor(size)


def tensor(values, device=None):
    return Tensor(len(values))


ones = empty
cuda = SimpleNamespace(
    device_count=lambda: _start() or len(state.visible),
    get_arch_list=lambda: ["sm_80", "gfx90a"],
    get_device_properties=lambda index: SimpleNamespace(total_memory=TOTAL, gcnArchName="gfx90a:xnack-"),
    set_per_process_memory_fraction=lambda share, index: state.fractions.update({index: share}),
    get_per_process_memory_fraction=lambda: state.fractions.get(0, 1.0),
    synchronize=lambda index=None: _start(),
    memory_allocated=lambda: state.allocated,
    max_memory_allocated=lambda index: state.peak,
    reset_peak_memory_stats=lambda index: setattr(state, "peak", state.allocated),
    memory_reserved=lambda index=None: state.reserved,
    empty_cache=lambda: setattr(state, "reserved", state.allocated),
)

"""Ask a GPU driver which cards it shows.

A driver reads variables such as CUDA_VISIBLE_DEVICES once, when it is initialised. So the query runs in a
subprocess, with this file as its script, and the worker can still narrow the variables to one card.
"""

import ctypes
import json
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

_ERROR_NO_DEVICE = 100  # The same code in CUDA and in HIP.


class Card(NamedTuple):
    name: str
    memory: int


class DriverError(Exception):
    """The driver could not be loaded, or failed to list its cards."""


def cards(libraries: Sequence[str], functions: Sequence[str]) -> list[Card]:
    """List the visible cards, using the first of `libraries` that loads.

    `functions` names the driver's calls, in this order: init, device count, handle, name and total memory.
    """
    command = [sys.executable, "-I", "-S", __file__, json.dumps([libraries, functions])]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise DriverError(result.stderr.strip().rpartition("\n")[2] or "the driver crashed")
    return [Card(*fields) for fields in json.loads(result.stdout.splitlines()[-1])]


def _load_library(libraries: Sequence[str]) -> ctypes.CDLL:
    for library in libraries:
        try:
            return ctypes.CDLL(library)
        except OSError:
            continue
    sys.exit(f"{libraries[-1]} cannot be loaded")


def _query_driver(libraries: Sequence[str], functions: Sequence[str]) -> list[Card]:
    driver = _load_library(libraries)

    def call(function: str, *arguments: object) -> None:
        if code := getattr(driver, function)(*arguments):
            meaning = ", no device" if code == _ERROR_NO_DEVICE else ""
            sys.exit(f"{function} gave error {code}{meaning}")

    init, get_count, get_handle, get_name, get_memory = functions
    count, handle, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name = ctypes.create_string_buffer(256)
    found = []
    call(init, 0)
    call(get_count, ctypes.byref(count))
    for index in range(count.value):
        call(get_handle, ctypes.byref(handle), index)
        call(get_name, name, len(name), handle)
        call(get_memory, ctypes.byref(memory), handle)
        found.append(Card(name.value.decode(errors="replace"), memory.value))
    return found


if __name__ == "__main__":
    print(json.dumps(_query_driver(*json.loads(sys.argv[1]))))

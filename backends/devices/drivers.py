"""Ask a GPU driver which cards it shows.

A driver reads its visibility variables once, when it starts. So the question is put in a process of its own,
which runs this file, and the worker can still narrow them to one card.
"""

import ctypes
import json
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple


class Card(NamedTuple):
    name: str
    memory: int


class DriverError(Exception):
    pass


def cards(libraries: Sequence[str], functions: Sequence[str]) -> list[Card]:
    """`functions` name the driver's calls for: start, count, handle, name and memory."""
    command = [sys.executable, "-I", "-S", __file__, json.dumps([libraries, functions])]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise DriverError(result.stderr.strip().rpartition("\n")[2] or "the driver crashed")
    return [Card(*each) for each in json.loads(result.stdout.splitlines()[-1])]


def _open(libraries: Sequence[str]) -> ctypes.CDLL:
    for library in libraries:
        try:
            return ctypes.CDLL(library)
        except OSError:
            continue
    sys.exit(f"{libraries[-1]} cannot be loaded")


def _ask(libraries: Sequence[str], functions: Sequence[str]) -> list[Card]:
    driver = _open(libraries)

    def call(function: str, *arguments: object) -> None:
        if code := getattr(driver, function)(*arguments):
            sys.exit(f"{function} gave error {code}" + (", no device" if code == 100 else ""))

    start, get_count, get_handle, get_name, get_memory = functions
    count, handle, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name, found = ctypes.create_string_buffer(256), []
    call(start, 0)
    call(get_count, ctypes.byref(count))
    for index in range(count.value):
        call(get_handle, ctypes.byref(handle), index)
        call(get_name, name, len(name), handle)
        call(get_memory, ctypes.byref(memory), handle)
        found.append(Card(name.value.decode(errors="replace"), memory.value))
    return found


if __name__ == "__main__":
    print(json.dumps(_ask(*json.loads(sys.argv[1]))))

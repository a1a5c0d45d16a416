"""RKNNLite, with the signatures of rknn-toolkit-lite2 2.5. A model is a file that holds a factor."""

from pathlib import Path

import numpy as np


class RKNNLite:
    def load_rknn(self, path, key_path=None):
        self._data = Path(path).read_bytes()
        return 0 if self._data else -1

    def init_runtime(self, target=None, device_id=None, async_mode=False, core_mask=0):
        self._core = core_mask
        return 0 if self._data.startswith(b"RKNN") else -1

    def inference(self, inputs, data_type=None, data_format=None):
        if not isinstance(inputs, list) or any(len(each) != 1 or each.dtype.itemsize > 4 for each in inputs):
            return None
        return [inputs[0].astype(np.float32) * float(self._data[4:]), np.array([[self._core]])]

    def release(self):
        print("released")

"""A model that answers a tensor's checksum, to show that every byte has reached it."""

import zlib

from tests.raw_http import tensor_request

INFER = "/v2/models/b/infer"
_HANDLER = """
    import os
    import time
    import zlib

    import numpy as np

    def preprocess(item, context):
        # The items behind this one in its batch stay unread meanwhile.
        if gate := context.parameters.get("gate"):
            open(gate + ".reached", "w").close()
            while not os.path.exists(gate):
                time.sleep(0.01)
        print("read", zlib.crc32(item["x"]))
        return item

    class Model:
        def predict(self, items, contexts):
            return [{"crc": np.array([zlib.crc32(item["x"])])} for item in items]
"""


def bundle(**more_files):
    return {"handler.py": _HANDLER, **more_files}


def is_right(http, content):
    body, headers = tensor_request(content)
    answer = http.post(INFER, content=body, headers=headers).json()
    return answer["outputs"][0]["data"] == [zlib.crc32(content)]

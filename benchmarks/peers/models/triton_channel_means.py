from typing import Any

import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        arrays = (triton.get_input_tensor_by_name(each, "x").as_numpy() for each in requests)
        return [triton.InferenceResponse([triton.Tensor("y", x.mean(axis=(2, 3)))]) for x in arrays]

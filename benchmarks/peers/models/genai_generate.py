"""Time OpenVINO GenAI's continuous batching on a GGUF file, without HTTP. Arguments and result are JSON."""

import json
import sys
import time
from typing import Any

sys.modules["openvino_telemetry"] = None  # Importing openvino would send a usage event.

import numpy as np  # noqa: E402
import openvino  # noqa: E402
import openvino_genai  # noqa: E402

FLOAT32 = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
}


def main(path: str, is_exact: bool, prompts: list[list[int]], new_tokens: int, alone: int) -> dict[str, Any]:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = 1
    pipeline = openvino_genai.ContinuousBatchingPipeline(path, scheduler, "CPU", FLOAT32 if is_exact else {})
    config = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, min_new_tokens=new_tokens)

    def generate(batch: list[list[int]]) -> tuple[float, list[list[int]]]:
        started = time.perf_counter()
        results = pipeline.generate(
            [openvino.Tensor(np.array([ids])) for ids in batch], [config] * len(batch)
        )
        return time.perf_counter() - started, [result.m_generation_ids[0] for result in results]

    generate(prompts)
    seconds, tokens = generate(prompts)
    seconds_alone = sum(generate([ids])[0] for ids in prompts[:alone])
    return {"seconds": seconds, "seconds_alone": seconds_alone, "tokens": tokens}


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))

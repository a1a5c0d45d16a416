"""Short prompts at once and alone, and a long one twice. No text may end early, so all do equal work."""

import itertools
import json
import time
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

from . import servers, weights
from .environments import installed, run
from .load import Request, as_json, send
from .stage import Stage
from .weights import SMOL
from .workload import Contender, Figures, Measure, Target, Turn, Workload, described

RATE = Measure("Tokens/s, 16 clients")
RATE_ALONE = Measure("Tokens/s, 1 client")
SAMPLED = Measure("Rate with top_p, as a share of the greedy rate", is_speed=False)
LONG = Measure("Seconds for a prompt of 870 tokens", lower_is_better=True, is_speed=False)
REPEATED = Measure("The same with another ending, as a share of that", lower_is_better=True, is_speed=False)
EQUAL = Measure("Texts equal to generate's, of 16", is_speed=False)
TOPICS = ("the sea", "bread", "old trains", "winter")
FORMS = ("A story about {}:", "Three facts about {} are", "Nobody knows why {}", "My essay on {} begins with")
PROMPTS = [form.format(topic) for topic in TOPICS for form in FORMS]
PROMPTS_ALONE = 3
NEW_TOKENS = 32
LONG_TOKENS = 870
END_TOKEN = 2
GREEDY = {"max_tokens": NEW_TOKENS, "temperature": 0, "logit_bias": {END_TOKEN: -100}}
TOP_P = GREEDY | {"temperature": 1, "top_p": 0.9, "top_k": 0}


class Generate:
    """transformers' own loop, in this process. Its texts are the reference."""

    def __init__(self) -> None:
        import transformers  # Slow to import, and only needed here.

        self.model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        self._continue(PROMPTS[0])

    def turn(self, seconds: int) -> Figures:
        """It runs one request at a time, however many clients there are."""
        started = time.perf_counter()
        for prompt in PROMPTS[:PROMPTS_ALONE]:
            self._continue(prompt)
        rate = PROMPTS_ALONE * NEW_TOKENS / (time.perf_counter() - started)
        return {RATE.label: rate, RATE_ALONE.label: rate}

    def count_equal(self, texts: list[str], *, is_exact: bool) -> int:
        equal = sum(ours == theirs for ours, theirs in zip(self._texts, texts, strict=True))
        if is_exact and equal < len(PROMPTS):
            raise RuntimeError(f"only {equal} of {len(PROMPTS)} texts equal generate's")
        return equal

    def decode(self, tokens: Any) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def long_prompts(self, number: int) -> list[str]:
        """Two that differ only in their last words, and from their first word on from any other number's."""
        orders = " ".join(f"Order {n} of {TOPICS[n % 4]} books left on day {n * 3}." for n in range(100))
        shared = self.decode(self.tokenizer.encode(f"{number}. {orders}")[: LONG_TOKENS - 5])
        return [f"{shared}\nWho ordered them?", f"{shared}\nWhen did they leave"]

    @cached_property
    def _texts(self) -> list[str]:
        return [*map(self._continue, PROMPTS)]

    def _continue(self, prompt: str) -> str:
        made = self.model.generate(
            **self.tokenizer(prompt, return_tensors="pt"),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            suppress_tokens=[END_TOKEN],
            pad_token_id=END_TOKEN,
        )
        return self.decode(made[0, -NEW_TOKENS:])


reference = cache(Generate)


def completions(prompts: list[str], settings: dict[str, Any]) -> list[Request]:
    return [as_json("/v1/completions", settings | {"prompt": prompt}) for prompt in prompts]


def tokens_per_second(stage: Stage, requests: list[Request], clients: int) -> tuple[float, list[str]]:
    load, answers = send(stage, requests, clients)
    if any(each["usage"]["completion_tokens"] != NEW_TOKENS for each in answers):
        raise RuntimeError(f"an answer does not have {NEW_TOKENS} tokens")
    return load.per_second * NEW_TOKENS, [each["choices"][0]["text"] for each in answers]


def server(
    name: str, launch: Callable[..., None], is_exact: bool, reusing: dict[str, Any], /, **settings: Any
) -> Contender:
    """`reusing` is what a request must say for its prefix to be reused. The short prompts never are."""

    def start(stage: Stage) -> Turn:
        launch(stage, **settings)
        send(stage, completions(PROMPTS, GREEDY | {"max_tokens": 4}), len(PROMPTS))
        numbers = itertools.count()

        def turn(seconds: int) -> Figures:
            rate, texts = tokens_per_second(stage, completions(PROMPTS, GREEDY), len(PROMPTS))
            sampled, _ = tokens_per_second(stage, completions(PROMPTS, TOP_P), len(PROMPTS))
            alone, _ = tokens_per_second(stage, completions(PROMPTS[:PROMPTS_ALONE], GREEDY), 1)
            long = completions(reference().long_prompts(next(numbers)), GREEDY | reusing | {"max_tokens": 1})
            first_ms, second_ms = (send(stage, [request])[0].median_ms for request in long)
            return {
                RATE.label: rate,
                RATE_ALONE.label: alone,
                SAMPLED.label: sampled / rate,
                LONG.label: first_ms / 1000,
                REPEATED.label: second_ms / first_ms,
                EQUAL.label: reference().count_equal(texts, is_exact=is_exact),
            }

        return turn

    return Contender(name, described(settings), start)


def genai(kind: str, settings: str) -> Contender:
    def turn(seconds: int) -> Figures:
        arguments = {
            "path": str(weights.smol_gguf(kind)),
            "is_exact": kind == "F16",
            "prompts": [reference().tokenizer.encode(prompt) for prompt in PROMPTS],
            "new_tokens": NEW_TOKENS,
            "alone": PROMPTS_ALONE,
        }
        python, script = installed("genai") / "bin/python", servers.MODELS / "genai_generate.py"
        result = json.loads(run(python, script, json.dumps(arguments)).splitlines()[-1])
        return {
            RATE.label: len(PROMPTS) * NEW_TOKENS / result["seconds"],
            RATE_ALONE.label: PROMPTS_ALONE * NEW_TOKENS / result["seconds_alone"],
            EQUAL.label: reference().count_equal(
                [*map(reference().decode, result["tokens"])], is_exact=False
            ),
        }

    return Contender(f"GenAI {kind}", f"OpenVINO GenAI without HTTP, {settings}", lambda stage: turn)


def llama(kind: str, cache_type: str) -> Contender:
    launch = partial(servers.llama, kind=kind)
    return server(
        f"llama.cpp {kind}", launch, False, {"cache_prompt": True}, parallel=16, cache_type=cache_type
    )


modelbay = partial(servers.modelbay, source=f"hf:{SMOL}")
OPENVINO, INT8 = "modelbay openvino", "modelbay int8"

WORKLOAD = Workload(
    "generation",
    "SmolLM2-135M-Instruct: short prompts, 32 new tokens each, greedy",
    [RATE, RATE_ALONE, SAMPLED, LONG, REPEATED, EQUAL],
    [
        Contender("generate", "one request at a time, without HTTP", lambda stage: reference().turn),
        server("modelbay", modelbay, True, {}),
        server(OPENVINO, modelbay, True, {}, options={"engine": "openvino"}),
        server(INT8, modelbay, False, {}, options={"engine": "openvino", "precision": "int8"}),
        llama("F32", "f32"),
        llama("Q8_0", "f16"),
        genai("F16", "float32 arithmetic; it cannot read F32 weights"),
        genai("Q8_0", "its default precision"),
    ],
    [
        Target(RATE, 5, "generate"),
        Target(RATE, 1.3, "llama.cpp F32", ours=OPENVINO),
        Target(RATE, 0.85, "GenAI F16", ours=OPENVINO),
        Target(RATE, 1.5, "llama.cpp Q8_0", ours=INT8),
        Target(RATE_ALONE, 0.55, "llama.cpp F32"),
        Target(SAMPLED, 0.9),
        Target(REPEATED, 0.1),
        Target(REPEATED, 0.1, ours=OPENVINO),
    ],
)

"""Sixteen prompts at once, greedy, in float32. All are kept from ending early, so all do equal work."""

import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from . import servers
from .load import as_json, send
from .stage import Stage
from .weights import SMOL
from .workload import Contender, Figures, Measure, Target, Turn, Workload, described

RATE = Measure("Tokens/s, 16 clients")
EQUAL = Measure("Texts equal to generate's, of 16", is_speed=False)
TOPICS = ("the sea", "bread", "old trains", "winter")
FORMS = ("A story about {}:", "Three facts about {} are", "Nobody knows why {}", "My essay on {} begins with")
PROMPTS = [form.format(topic) for topic in TOPICS for form in FORMS]
NEW_TOKENS = 32
END_TOKEN = 2


class Generate:
    """transformers' own loop, in this process. Its texts are the reference, so its turn comes first."""

    def __init__(self) -> None:
        import transformers  # Slow to import, and only needed here.

        self.model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        self.texts: list[str] = []
        self._continue(PROMPTS[0])

    def turn(self, seconds: int) -> Figures:
        started = time.perf_counter()
        self.texts = [*map(self._continue, PROMPTS)]
        return {RATE.label: len(PROMPTS) * NEW_TOKENS / (time.perf_counter() - started)}

    def count_equal(self, texts: list[str]) -> int:
        self.texts = self.texts or [*map(self._continue, PROMPTS)]  # Under --only, it may have had no turn.
        return sum(ours == theirs for ours, theirs in zip(self.texts, texts, strict=True))

    def _continue(self, prompt: str) -> str:
        made = self.model.generate(
            **self.tokenizer(prompt, return_tensors="pt"),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            suppress_tokens=[END_TOKEN],
            pad_token_id=END_TOKEN,
        )
        return self.tokenizer.decode(
            made[0, -NEW_TOKENS:], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


reference = cache(Generate)


def contender(name: str, launch: Callable[..., None], exact: bool, /, **settings: Any) -> Contender:
    def start(stage: Stage) -> Turn:
        launch(stage, **settings)
        greedy = {"max_tokens": NEW_TOKENS, "temperature": 0, "logit_bias": {END_TOKEN: -100}}
        warm_up = [as_json("/v1/completions", greedy | {"prompt": each, "max_tokens": 4}) for each in PROMPTS]
        requests = [as_json("/v1/completions", greedy | {"prompt": each}) for each in PROMPTS]
        send(stage, warm_up, len(PROMPTS))

        def turn(seconds: int) -> Figures:
            load, answers = send(stage, requests, len(PROMPTS))
            if any(each["usage"]["completion_tokens"] != NEW_TOKENS for each in answers):
                raise RuntimeError(f"an answer does not have {NEW_TOKENS} tokens")
            equal = reference().count_equal([each["choices"][0]["text"] for each in answers])
            if exact and equal < len(PROMPTS):
                raise RuntimeError(f"only {equal} of {len(PROMPTS)} texts equal generate's")
            return {RATE.label: load.per_second * NEW_TOKENS, EQUAL.label: equal}

        return turn

    return Contender(name, described(settings), start)


llama = partial(contender, "llama.cpp", servers.llama, False)

WORKLOAD = Workload(
    "generation",
    "SmolLM2-135M-Instruct: 16 prompts, 32 new tokens each, greedy, float32",
    [RATE, EQUAL],
    [
        Contender("generate", "one request at a time, without HTTP", lambda stage: reference().turn),
        contender("modelbay", partial(servers.modelbay, source=f"hf:{SMOL}"), True),
        llama(parallel=16, unified_cache=True),
    ],
    [Target(RATE, 5, "generate")],
)

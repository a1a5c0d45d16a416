"""Stand-ins for the models that the API's examples speak of.

The language models have fixed answers, but read each request with the built-in runtimes' own parsers.
"""

import textwrap

from tests import bundles

PLUGIN = """
    import msgspec
    from backends.language.decision.questions import Question
    from backends.language.generation.chat import messages, tools
    from backends.language.generation.structured.response_format import ResponseFormat
    from modelbay import Runner, Runtime, Step, StreamingRunner, hookimpl

    class Chat(StreamingRunner):
        task = "text-generation"
        facts = {"max_model_len": 8192, "modalities": ["text"], "capabilities": ["response_format", "tools"]}

        def prepare(self, item, context):
            context.usage |= {"input_tokens": 24, "output_tokens": 8, "cached_tokens": 16}
            read = msgspec.convert(item.get("messages", []), list[messages.Message])
            messages.to_turns(read, takes_pictures=False)
            msgspec.convert(context.parameters.get("response_format"), ResponseFormat | None)
            toolset = tools.choose_tools(msgspec.convert(dict(context.parameters), tools.ToolSettings))
            if toolset.is_forced:
                name = toolset.functions[0].name
                calls = [{"index": 0, "name": name, "arguments": "{"}, {"index": 0, "arguments": "}"}]
                whole = {"text": "", "tool_calls": [{"name": name, "arguments": "{}"}]}
                return [{"text": "", "tool_calls": [call]} for call in calls], whole
            whole = {"text": "It is Oslo.", "reasoning_content": "Easy."}
            if "logprobs" in context.parameters:
                token = {"token": "It", "logprob": -0.5, "bytes": [73, 116]}
                whole["logprobs"] = [token | {"top_logprobs": [token]}]
            return [{"text": "It is", "reasoning_content": "Easy."}, {"text": " Oslo."}], whole

        def step(self, items, contexts):
            return [Step(pieces.pop(0), not pieces, whole) for pieces, whole in items]

    class Embed(Runner):
        task = "embedding"

        def predict(self, items, contexts):
            for context in contexts:
                context.usage |= {"input_tokens": 14, "truncated_inputs": 0}
            return [self.answer() for _ in items]

        def answer(self):
            return [0.5] * 4

    class Rerank(Embed):
        task = "rerank"

        def answer(self):
            return 0.5

    class Speech(Runner):
        task = "automatic-speech-recognition"
        facts = {"translates": True}

        def predict(self, items, contexts):
            for context in contexts:
                context.usage["audio_seconds"] = 2
            text = {"text": "Good morning."}
            return [text | {"segments": [text | {"start": 0, "end": 1.5}]} for _ in items]

    class Triage(Runner):
        task = "decision"

        def predict(self, items, contexts):
            return [self.decide(msgspec.convert(item["questions"], dict[str, Question])) for item in items]

        def decide(self, questions):
            answers = {name: question.answer([0.9, 0.1]) for name, question in questions.items()}
            return {"answers": answers, "calibration": {"temperature": 1.0}, "prompt_sha256": "0" * 64}

    class StandIn(Runtime):
        name = "stand-in"

        def load(self, bundle, context):
            return globals()[(bundle.path / "class").read_text()]()

    @hookimpl
    def modelbay_runtimes():
        return [StandIn()]
"""
LANGUAGE_MODELS = ("chat", "embed", "rerank", "speech", "triage")
CLASSIFIER = """
    class Model:
        def __init__(self, context):
            print("Loading weights")

        def predict(self, items, contexts):
            labels = ["negative" if "broke" in str(item) else "positive" for item in items]
            return [[{"label": label, "score": 0.9}] for label in labels]
"""


def install(folder):
    """Gives what to put on the server's PYTHONPATH."""
    return str(bundles.write(folder, bundles.plugin("stand_ins", PLUGIN)))


def language_model(name):
    return {"model.yaml": f"name: {name}\nimpl: stand-in", "class": name.title()}


def sentiment(mark):
    declared = "name: sentiment\ntask: classification\nlabels: [negative, positive]"
    return {"model.yaml": declared, "handler.py": textwrap.dedent(CLASSIFIER), "weights": mark}

"""A runtime that generates, with token counts and at a pace that the prompt sets."""

from tests import bundles

# Each word of the prompt is a step. A path is waited for, and "break" fails. Any other word is said again.
# A bundle may have a file "break-WORD", and then fails on that word too.
PLUGIN = """
    import pathlib, time
    from modelbay import Runtime, Step, StreamingRunner, hookimpl

    class Talker(StreamingRunner):
        task = "text-generation"

        def __init__(self, folder):
            self.folder = folder

        def prepare(self, item, context):
            words = item["prompt"].split()
            context.usage |= {"input_tokens": len(words), "output_tokens": 0, "cached_tokens": 1}
            return {"left": words, "text": ""}

        def step(self, items, contexts):
            time.sleep(0.002)
            return list(map(self.say, items, contexts))

        def say(self, item, context):
            word, piece = item["left"][0], None
            if word == "break" or (self.folder / f"break-{word}").exists():
                return RuntimeError("it broke")
            if not word.startswith("/"):
                piece = {"text": word}
                item["text"] += word
                context.usage["output_tokens"] += 2
            if piece or pathlib.Path(word).exists():
                del item["left"][0]
            return Step(piece, not item["left"], {"text": item["text"]})

    class Talks(Runtime):
        name = "talks"

        def load(self, bundle, context):
            return Talker(bundle.path)

    @hookimpl
    def modelbay_runtimes():
        return [Talks()]
"""


def install(folder):
    """Gives what to put on the server's PYTHONPATH."""
    return str(bundles.write(folder, bundles.plugin("talks", PLUGIN)))


def bundle(mark="a"):
    return {"model.yaml": "impl: talks", mark: ""}

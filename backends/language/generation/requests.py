"""Check a request, and set up its sequence: the prompt's tokens, the limits, and the output parser."""

from functools import cached_property, partial
from typing import Any

from msgspec import Struct

from backends.errors import InputError
from backends.language.generation import output_parsers, tool_parsers
from backends.language.generation.chat import tool_tags
from backends.language.generation.chat.messages import Message, picture_urls, text_of, to_turns
from backends.language.generation.chat.template import ChatTemplate
from backends.language.generation.chat.tools import Toolset, ToolSettings, choose_tools
from backends.language.generation.config import GenerationConfig
from backends.language.generation.engines import Engine
from backends.language.generation.generation import Generation, StopConditions
from backends.language.generation.prompts import Prompt, TokenizedPrompt, Vocabulary, read_prompt
from backends.language.generation.sampling import Settings
from backends.language.generation.structured.constraints import GrammarCompiler
from backends.language.generation.structured.response_format import ResponseFormat, answer_schema
from backends.language.generation.structured.schemas import CompiledSchema
from backends.language.generation.text_stream import TextStream
from backends.language.parameters import check_ids, checked_parameters
from backends.plugins.context import Context

_PROMPT_END = 10  # Tokens. Enough for a template's opening of the reasoning.


class _FormatSettings(Struct):
    response_format: ResponseFormat | None = None
    chat_template_kwargs: dict[str, Any] = {}


PARAMETERS = tuple(
    name for kind in (Settings, ToolSettings, _FormatSettings) for name in kind.__struct_fields__
)


class RequestReader:
    """Turns one model's requests into `Generation`s. The `Generator` owns it."""

    def __init__(self, engine: Engine, config: GenerationConfig) -> None:
        self.template = ChatTemplate(engine.tokenizer, takes_pictures=engine.picture_reader is not None)
        self._engine = engine
        self._config = config
        self._vocabulary = Vocabulary(engine.tokenizer, engine.vocab_size)

    def read(self, item: Any, context: Context) -> Generation:
        given = {key: value for key, value in context.parameters.items() if value is not None}
        prompt = read_prompt(item)
        settings = self._checked_settings(given)
        formats = checked_parameters(given, _FormatSettings)
        tools = choose_tools(checked_parameters(given, ToolSettings))
        answer = answer_schema(formats.response_format)
        if prompt.messages:
            variables = formats.chat_template_kwargs
            tokenized = self._tokenize_chat(
                prompt.messages, tools, variables, context, needs_tags=bool(answer)
            )
        elif tools.functions or formats.chat_template_kwargs:
            param = "tools" if tools.functions else "chat_template_kwargs"
            raise InputError(f'"{param}" needs "messages", not a prompt', param=param)
        else:
            tokenized = TokenizedPrompt(self._vocabulary.encode(prompt))
        check_ids(tokenized.ids, self._vocabulary.size)  # A tokenizer may have tokens that its model lacks.
        stops = self._stop_conditions(
            prompt, settings, self._max_new_tokens(tokenized.ids, settings, context)
        )
        parser = self._parser(prompt, tokenized.ids, tools, answer)
        return Generation(prompt, tokenized, settings, stops, parser, self._vocabulary, self._config)

    def _checked_settings(self, given: dict[str, Any]) -> Settings:
        settings = checked_parameters(self._config.defaults | given, Settings)
        if not all(token.isascii() and token.isdigit() and len(token) < 10 for token in settings.logit_bias):
            raise InputError("the keys of logit_bias are token ids", param="logit_bias")
        check_ids([*map(int, settings.logit_bias)], self._vocabulary.size, "logit_bias")
        return settings

    def _tokenize_chat(
        self,
        messages: list[Message],
        tools: Toolset,
        variables: dict[str, Any],
        context: Context,
        *,
        needs_tags: bool,
    ) -> TokenizedPrompt:
        turns = to_turns(messages, takes_pictures=self.template.takes_pictures)
        text = self.template.render(turns, tools.described(), variables, needs_tags=needs_tags)
        if self._engine.picture_reader:
            if urls := picture_urls(messages):
                self._engine.picture_reader.refuse_placeholders(map(text_of, turns))
            return self._engine.picture_reader.tokenize(text, urls, context)
        return TokenizedPrompt(self._vocabulary.encode_plain(text))

    def _max_new_tokens(self, ids: list[int], settings: Settings, context: Context) -> int:
        max_length = self._engine.max_length
        max_tokens = settings.max_tokens
        if max_tokens is None:
            wanted = max(context.options["max_tokens"], settings.min_tokens)
            max_tokens = max(1, min(wanted, max_length - len(ids)))
        if len(ids) + max_tokens > max_length:
            raise InputError(
                f"the prompt has {len(ids)} tokens and max_tokens is {max_tokens}, but this model's "
                f"context holds {max_length}; shorten one of them",
                param="max_tokens" if len(ids) < max_length else None,
            )
        if settings.min_tokens > max_tokens:
            message = (
                f'"min_tokens" is {settings.min_tokens}, but the answer may have only {max_tokens} tokens'
            )
            raise InputError(message, param="min_tokens")
        return max_tokens

    def _stop_conditions(self, prompt: Prompt, settings: Settings, max_tokens: int) -> StopConditions:
        own = [settings.stop] if isinstance(settings.stop, str) else settings.stop
        strings = [*own, *self._config.stops]
        # Special tokens have no text, so the stream would not see them.
        tokens = {self._vocabulary.special[stop] for stop in strings if stop in self._vocabulary.special}
        end_tokens = self._chat_end_tokens if prompt.messages else self._config.end_tokens
        if not settings.ignore_eos:
            tokens |= end_tokens
        known = {token for token in tokens if 0 <= token < self._vocabulary.size}
        return StopConditions(max_tokens, strings, known)

    def _parser(
        self, prompt: Prompt, ids: list[int], tools: Toolset, answer: CompiledSchema | None
    ) -> output_parsers.OutputParser:
        decode = self._vocabulary.decode
        if not tools.functions:
            stream = TextStream(decode, [] if prompt.messages else ids)
            if answer is None:
                return output_parsers.OutputParser(stream)
            constraint = self._grammars.constraint(f"start: {answer.rule}", "response_format")
            return output_parsers.JsonParser(stream, constraint, answer)
        if self.template.tool_format != "own" or tools.is_forced or answer:
            return self._hermes_parser(ids, tools, None if tools.is_forced else answer)
        parser = self._engine.tokenizer.get_response_parser(prefix=ids, tools=tools.described())
        stream = TextStream(partial(decode, keep=self._vocabulary.special))
        names = [function.name for function in tools.functions]
        return tool_parsers.ResponseTemplateParser(stream, parser, names, parallel=tools.parallel)

    def _hermes_parser(
        self, ids: list[int], tools: Toolset, answer: CompiledSchema | None
    ) -> output_parsers.OutputParser:
        schemas = tools.argument_schemas()
        arguments = {name: schema.rule for name, schema in schemas.items()}
        rules = tool_tags.grammar_rules(arguments, self._grammars.literal)
        new_constraint = partial(self._grammars.constraint, f"start: call\n{rules}", "tools")
        first = new_constraint()  # Even if no call comes of it, a refusal comes before any text.
        calls = tool_parsers.HermesTools(new_constraint, schemas, tools.parallel)
        stream = TextStream(partial(self._vocabulary.decode, keep=[tool_tags.OPEN]))
        if answer:
            first = self._grammars.constraint(
                f"start: call | answer\nanswer: {answer.rule}\n{rules}", "tools"
            )
        elif not tools.is_forced:
            return tool_parsers.HermesToolParser(stream, calls, self._vocabulary.decode(ids[-_PROMPT_END:]))
        return tool_parsers.ForcedToolParser(stream, calls, first, answer)

    @cached_property
    def _chat_end_tokens(self) -> set[int]:
        end_of_turn = self.template.end_of_turn(self._vocabulary.special)
        return self._config.end_tokens if end_of_turn is None else {*self._config.end_tokens, end_of_turn}

    @cached_property
    def _grammars(self) -> GrammarCompiler:
        size = self._vocabulary.size
        # An ordinary token that ends free text, such as a line break, may also be a part of JSON.
        end_tokens = [
            token for token in self._chat_end_tokens & {*self._vocabulary.special.values()} if token < size
        ]
        return GrammarCompiler(self._engine.tokenizer, size, end_tokens)

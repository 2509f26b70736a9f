"""xgrammar's structural tags, which hold a call to its tool's schema and leave other text free."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import cast

import xgrammar
from xgrammar import structural_tag as tags

from pipeline.records.messages import name_of, parameters_of
from pipeline.records.values import Columns, Value
from pipeline.text.calls import SAMPLE_TOOL, CallFormat, Harmony
from pipeline.text.schemas import support
from pipeline.text.shortest import Endless

Schemas = Mapping[str, Value]  # of the tools that may be called, by name
# It is also told whether a call is required.
Builder = Callable[[Schemas, bool], tags.Format]

# xgrammar's name for each format.
_FAMILIES = {
    "json_tools": "qwen_3",
    "qwen3_coder": "qwen_3_coder",
    "gemma4": "gemma_4",
    "glm47": "glm_4_7",
    "kimi_k2": "kimi",
    "minimax_m2": "minimax",
    "llama": "llama",
}
_SPACES = 1  # in a row, outside strings; with no limit a model could pad until max_tokens


class CallTags:
    """Falsy for a format that has none."""

    def __init__(self, form: CallFormat) -> None:
        self._form = form
        builders: list[Builder] = [_harmony] if isinstance(form, Harmony) else []
        if family := _FAMILIES.get(form.name):
            builders.append(partial(_built_in, family))
        if form.name == "json_tools":
            builders.append(_json_in_tags)
        self._build = next(filter(self._admits_sample, builders), None)

    def __bool__(self) -> bool:
        return self._build is not None

    def of(self, tools: list[Columns], choice: str) -> tags.StructuralTag:
        assert self._build
        named = {name_of(tool): tool for tool in tools}
        if choice not in ("auto", "required"):
            named = {} if choice == "none" else {choice: named[choice]}
        if not named and not isinstance(self._form, Harmony):
            return tags.StructuralTag(format=tags.AnyTextFormat(excludes=[self._form.start]))
        schemas = {name: self._schema(tool) for name, tool in named.items()}
        turn = self._build(schemas, required := choice not in ("auto", "none"))
        if required and isinstance(turn, tags.TriggeredTagsFormat):
            # A model that is made to call would go on to say what it had meant to, until it is cut.
            call, gap = _either(*turn.tags), tags.RegexFormat(pattern=r";?[ \n]?")
            turn = tags.PlusFormat(content=_sequence(call, gap)) if choice == "required" else call
        return tags.StructuralTag(format=turn)

    def _schema(self, tool: Columns) -> Value:
        sorts = self._form.name == "gemma4"  # its template sorts arguments, so the model does too
        source = json.dumps(parameters_of(tool), sort_keys=sorts)
        # A mask would cut an argument, and the tool would run on it. Too long a one fails instead.
        schema: Value = support.without_max_length(json.loads(source))
        try:
            rewritten = support.rewrite(json.dumps(schema))
        except (support.Unsupported, Endless):
            return schema
        return cast(Value, rewritten.schema) if rewritten.engine == "xgrammar" else schema

    def _admits_sample(self, build: Builder) -> bool:
        """Models of one parser differ in their spacing, and each must be left its own."""
        sample = {name_of(SAMPLE_TOOL): parameters_of(SAMPLE_TOOL)}
        compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]))
        grammar = compiler.compile_structural_tag(tags.StructuralTag(format=build(sample, False)))
        return xgrammar.GrammarMatcher(grammar).accept_string(self._form.sample)


def _built_in(family: str, schemas: Schemas, required: bool) -> tags.Format:
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema}}
        for name, schema in schemas.items()
    ]
    whole = xgrammar.get_model_structural_tag(
        family, [*tools], "required" if required else "auto", max_whitespace_cnt=_SPACES
    ).format
    # What comes first is the reasoning, which is over before a grammar applies.
    return whole.elements[-1] if isinstance(whole, tags.SequenceFormat) else whole


def _json_in_tags(schemas: Schemas, required: bool) -> tags.Format:
    """Qwen's format with other spacing, or with a list of calls in one pair of tags."""
    space = tags.RegexFormat(pattern=r"[ \n]{0,2}")
    call = _either(
        *(
            _sequence(f'{{"name": "{name}", "arguments": ', _json(schema), "}")
            for name, schema in schemas.items()
        )
    )
    more = tags.StarFormat(content=_sequence(",", space, call))
    content = _either(call, _sequence("[", space, call, more, space, "]"))
    tag = tags.TagFormat(
        begin="<tool_call>", content=_sequence(space, content, space), end="</tool_call>"
    )
    return tags.TriggeredTagsFormat(triggers=["<tool_call>"], tags=[tag], at_least_one=required)


def _harmony(schemas: Schemas, required: bool) -> tags.Format:
    """A whole turn of gpt-oss. xgrammar's own tag lets one end with no call or answer in it."""

    def message(channel: str) -> tags.Format:
        text = tags.AnyTextFormat()
        begin, end = f"<|channel|>{channel}<|message|>", "<|end|>"
        whole = _sequence(tags.TagFormat(begin=begin, content=text, end=end), "<|start|>assistant")
        return tags.OptionalFormat(content=whole)

    def call(name: str, schema: Value) -> tags.Format:
        to, channel = f" to=functions.{name}", "<|channel|>commentary"
        kind = _either(" json", " <|constrain|>json", "<|constrain|>json")
        header = _sequence(_either(to + channel, channel + to), tags.OptionalFormat(content=kind))
        return _sequence(header, "<|message|>", _json(schema))

    endings = [_sequence(message("commentary"), call(*each)) for each in schemas.items()]
    if not required:
        endings.append(_sequence("<|channel|>final<|message|>", tags.AnyTextFormat()))
    return _sequence(message("analysis"), _either(*endings))


def _json(schema: Value) -> tags.Format:
    return tags.JSONSchemaFormat.model_validate(
        {"json_schema": schema, "max_whitespace_cnt": _SPACES}
    )


def _sequence(*parts: str | tags.Format) -> tags.Format:
    return tags.SequenceFormat(elements=list(map(_format, parts)))


def _either(*parts: str | tags.Format) -> tags.Format:
    return tags.OrFormat(elements=list(map(_format, parts)))


def _format(part: str | tags.Format) -> tags.Format:
    return tags.ConstStringFormat(value=part) if isinstance(part, str) else part

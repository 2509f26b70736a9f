"""Each family's way to call tools: its tokens, what its models write, and a short template."""

import json
from dataclasses import dataclass

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from pipeline.records import Model
from pipeline.text.tokenizer import tokenizer_of
from tests.engine import fake_model


@dataclass
class Family:
    files: list[str]  # patterns for the names of its real templates
    tokens: str  # the first ends a turn
    call: str  # with NAME, PORT and SEATS to fill in
    template: str
    separator: str | None = ""  # between two calls; None if a turn has only one
    around: str = "{}"  # all of a turn's calls
    reasoning: str = ""
    answer: str = "{}"
    is_constrained: bool = True

    def calls(self, *calls):
        each = (
            self.call.replace("NAME", name).replace("PORT", port).replace("SEATS", str(seats))
            for name, port, seats in calls
        )
        return self.around.format((self.separator or "").join(each))

    def save(self, folder, template=None):
        """A model's folder, with a tokenizer of bytes and this family's control tokens."""
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        device = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
        device.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        device.decoder = decoders.ByteLevel()
        device.add_special_tokens(tokens := self.tokens.split())
        fast = PreTrainedTokenizerFast(
            tokenizer_object=device, eos_token=tokens[0], bos_token="<s>"
        )
        fast.chat_template = template or self.template
        fast.save_pretrained(folder)
        (folder / "config.json").write_text("{}")
        return Model(str(folder))


def _chat(opening, call, result="{{ m.content }}", closing="<|im_end|>", thought=""):
    header = opening.replace("ROLE", "{{ m.role }}")
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}"
        + header
        + ("{% if m.reasoning_content %}" + thought + "{% endif %}")
        + ("{% if m.role == 'tool' %}" + result + "{% else %}{{ m.content }}{% endif %}")
        + ("{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}")
        + closing
        + ("{% endfor %}{% if add_generation_prompt %}" + opening.replace("ROLE", "assistant"))
        + "{% endif %}"
    )


_CHATML = "<|im_start|>ROLE\n"
_QWEN_TOKENS = "<|im_end|> <|im_start|> <tool_call> </tool_call> <tool_response> </tool_response>"
_THOUGHT = "<think>{{ m.reasoning_content }}</think>{{ '\n\n' }}"
_ARGUMENTS = '{"port": "PORT", "seats": SEATS}'
_JSON_CALL = '{"name": "NAME", "arguments": ' + _ARGUMENTS + "}"
_MISTRAL_TOKENS = "</s> [INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS] [/TOOL_RESULTS]"
_NINE = "{{ raise_exception('An id has nine characters') if c.id | length != 9 }}"

FAMILIES = {
    "qwen": Family(
        ["*Qwen2.5-7B*", "qwen2_5", "*Qwen3-0.6B*", "qwen3", "qwen3_instruct*", "*Hermes*"],
        _QWEN_TOKENS + " <think> </think>",
        f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
        _chat(
            "<|im_start|>ROLE{{ '\n' }}",
            "<tool_call>\n{{ f | tojson }}\n</tool_call>{{ '\n' if not loop.last }}",
            thought=_THOUGHT,
        ),
        separator="\n",
        reasoning="<think>Hm</think>\n\n",
    ),
    "qwen xml": Family(
        ["Qwen3-Coder*", "Qwen3.5*", "qwen3_5*", "qwen3_6*"],
        _QWEN_TOKENS + " <think> </think>",
        "<tool_call>\n<function=NAME>\n<parameter=port>\nPORT\n</parameter>\n"
        "<parameter=seats>\nSEATS\n</parameter>\n</function>\n</tool_call>",
        _chat(
            _CHATML,
            "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
            "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
            thought=_THOUGHT,
        ),
        separator="\n",
        reasoning="<think>Hm</think>\n\n",
    ),
    "smollm2": Family(
        ["smollm2-tools"],
        "<|im_end|> <|im_start|>",
        _JSON_CALL,
        _chat(_CHATML, "<tool_call>[{{ f | tojson }}]</tool_call>"),
        separator=", ",
        around="<tool_call>[{}]</tool_call>",
    ),
    "llama": Family(
        ["*Llama-3.[123]-*-Instruct", "llama3_[12]"],
        "<|eot_id|> <|start_header_id|> <|end_header_id|> <|python_tag|> <|eom_id|>",
        '{"name": "NAME", "parameters": ' + _ARGUMENTS + "}",
        _chat(
            "<|start_header_id|>ROLE<|end_header_id|>\n\n",
            "{{ raise_exception('One call at a time') if not loop.first }}"
            '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
            closing="<|eot_id|>",
        ),
        separator="; ",
    ),
    "mistral": Family(
        ["*Ministral-3*", "*Devstral*"],
        _MISTRAL_TOKENS,
        "[TOOL_CALLS]NAME[ARGS]" + _ARGUMENTS,
        _chat(
            "[INST]ROLE[/INST]",
            "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
            closing="</s>",
        ),
        is_constrained=False,
    ),
    "mistral ids": Family(
        ["*Mistral-Small-3.2*"],
        _MISTRAL_TOKENS,
        "[TOOL_CALLS]NAME[CALL_ID]a1b2c3d4e[ARGS]" + _ARGUMENTS,
        _chat(
            "[INST]ROLE[/INST]",
            _NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
            closing="</s>",
        ),
        is_constrained=False,
    ),
    "mistral list": Family(
        ["*Mistral-Nemo*"],
        _MISTRAL_TOKENS,
        _JSON_CALL,
        _chat("[INST]ROLE[/INST]", _NINE + "[TOOL_CALLS][{{ f | tojson }}]", closing="</s>"),
        separator=", ",
        around="[TOOL_CALLS][{}]",
        is_constrained=False,
    ),
    "gemma 4": Family(
        ["*gemma-4*"],
        '<turn|> <|turn> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|> '
        "<|channel> <channel|>",
        '<|tool_call>call:NAME{port:<|"|>PORT<|"|>,seats:SEATS}<tool_call|>',
        _chat(
            "<|turn>ROLE\n",
            "<|tool_call>call:{{ f.name }}{{ '{' }}{% for k, v in f.arguments | dictsort %}{{ k }}:"
            """{{ '<|"|>' ~ v ~ '<|"|>' if v is string else v }}{{ ',' if not loop.last }}"""
            "{% endfor %}}<tool_call|>",
            "<|tool_response>{{ m.content }}<tool_response|>",
            "<turn|>",
            "<|channel>thought\n{{ m.reasoning_content }}<channel|>",
        ),
        around="{}<|tool_response>",
        reasoning="<|channel>thought\nHm<channel|>",
    ),
    "gpt-oss": Family(
        ["*gpt-oss*", "gptoss"],
        "<|return|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>",
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>" + _ARGUMENTS,
        "{{ tools | tojson if tools }}{% for message in messages %}{% if message.thinking %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ message.thinking }}<|end|>{% endif %}"
        "<|start|>{{ message.role }}{% if message.tool_calls %}"
        "{% set f = message.tool_calls[0].function %} to=functions.{{ f.name }}"
        "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% else %}<|message|>{{ message.content }}<|end|>{% endif %}{% endfor %}"
        "<|start|>assistant",
        separator=None,
        around="{}<|call|>",
        reasoning="<|channel|>analysis<|message|>Hm<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
    ),
}


class ScriptedEngine:
    """The real step loop, over a model that says the lines of its folder's script.json in turn."""

    latest = None

    def __init__(self, settings):
        ScriptedEngine.latest, (model,) = self, settings.models
        with open(f"{model.name}/script.json") as file:  # noqa: PTH123
            self._lines = iter(json.load(file))
        self.tokenizer, self.prompts = tokenizer_of(model), []
        self._step_loop = fake_model.step_loop(model, lambda tokens: self._say(tokens), step=4096)
        self.usage, self.step = self._step_loop.usage, self._step_loop.step
        self.withdraw = self._step_loop.withdraw

    @property
    def pending(self):
        return self._step_loop.pending

    def submit(self, requests):
        (request,) = requests
        self.prompts += self.tokenizer.prompts(requests)
        line, markers = next(self._lines), self.tokenizer.markers
        if self.tokenizer.decode(self.prompts[-1]).rstrip().endswith(markers.open):
            line = line.removeprefix(markers.open)  # the template has opened the reasoning
        self._say = fake_model.scripted(request, line)
        self._step_loop.submit(requests)

    def running(self):
        return []

    def notices(self):
        return []

"""Chat templates with their own formats for calls, on a tiny model with random weights."""

import json

import pytest
import torch
import transformers

from gateways import client
from harness import Server
from modelport.runtimes.language.tool_calls import GENERAL, CallFormat, CallReader, format_of
from pretrained import SMOL, download

TURN = """{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% if m.tool_calls %}CALLS{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
EACH = "{% for c in m.tool_calls %}{% if not loop.first %}SEPARATOR{% endif %}CALL{% endfor %}"
OBJECT = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
NAME, ARGUMENTS = '{"name": "', '", "arguments": '


def template(call, separator="", before="", after=""):
    calls = EACH.replace("SEPARATOR", separator).replace("CALL", call)
    return TURN.replace("CALLS", before + calls + after)


ONLY_ONE = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
FORMATS = {
    "tags": (
        template(f"<call>{OBJECT}</call>", " "),
        CallFormat(f"<call>{NAME}", ARGUMENTS, f"}}</call> <call>{NAME}", "}</call>"),
    ),
    "bare": (template(OBJECT, before=ONLY_ONE), CallFormat(NAME, ARGUMENTS, "", "}")),
    "list": (
        template(OBJECT, ", ", "[CALLS][", "]"),
        CallFormat(f"[CALLS][{NAME}", ARGUMENTS, f"}}, {NAME}", "}]"),
    ),
    "spaced": (
        template(OBJECT, ", ", "[CALLS] [", "]"),
        CallFormat(f"[CALLS] [{NAME}", ARGUMENTS, f"}}, {NAME}", "}]"),
    ),
    "special": (
        template("[CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"),
        CallFormat("[CALLS]", "[ARGS]", "[CALLS]", ""),
    ),
    "xml": (template("<f={{ c.function.name }}>{{ c.function.arguments.probe_key }}</f>"), None),
}
SCHEMA = {"properties": {"a": {"const": "é}"}}, "required": ["a"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]


@pytest.fixture(scope="module")
def tokenizer():
    made = transformers.AutoTokenizer.from_pretrained(download(SMOL))
    made.add_tokens(["[CALLS]", "[ARGS]"], special_tokens=True)
    made.add_tokens(["<call>", "</call>"])
    return made


def as_sentencepiece():
    """A tokenizer like Mistral's, whose decoder drops the space that a text begins with."""
    pieces = ["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    made = transformers.LlamaTokenizer(vocab=vocabulary, merges=[])
    made.add_tokens(["[CALLS]"], special_tokens=True)
    return made


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--on-demand") as running:
        yield running


@pytest.mark.parametrize("name", FORMATS)
def test_a_templates_format_is_learned(tokenizer, name):
    def render(messages, tools):
        return tokenizer.apply_chat_template(messages, tools, None, text, tokenize=False)

    text, expected = FORMATS[name]
    assert format_of(render) == expected


@pytest.mark.parametrize("form", [GENERAL, *(f for _, f in FORMATS.values() if f)])
@pytest.mark.parametrize("size", [1, 3, 1000])
def test_calls_are_found_however_the_text_is_cut(form, size):
    arguments = json.dumps({"a": form.tail + form.between})
    calls = [("f", arguments), ("g", "{}")][: 2 if form.between else 1]
    before = "a < b [ <c" if form.marker else " "
    text = before + form.head + form.between.join(map(form.middle.join, calls)) + form.tail
    reader = CallReader(form, ["f", "g"])
    content = "".join(reader.add(text[at : at + size]) for at in range(0, len(text), size))
    assert (content, reader.calls()) == (before, calls)


def test_json_in_the_middle_of_a_text_is_no_call():
    reader, text = CallReader(FORMATS["bare"][1], ["f"]), f"Like so: {NAME}f{ARGUMENTS}{{}}}}"
    assert ("".join(map(reader.add, text)), reader.calls()) == (text, [])


@pytest.mark.slow
@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("name", FORMATS)
def test_a_call_is_written_and_read_in_the_templates_format(server, folder, tokenizer, name):
    tokenizer = as_sentencepiece() if name == "spaced" else tokenizer
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=len(tokenizer))
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / name)
    tokenizer.chat_template, form = FORMATS[name]
    tokenizer.save_pretrained(folder / name)

    def calls(**options):
        messages = [{"role": "user", "content": "Hi"}]
        fields = {"model": name, "messages": messages, "tools": TOOLS, "max_tokens": 200}
        choice = client(server).chat.completions.create(**fields, **options).choices[0]
        assert choice.message.content is None
        return [
            (c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls
        ]

    one = {"parallel_tool_calls": False, "temperature": 0}
    assert calls(tool_choice="required", **one) == [("f", {"a": "é}"})]
    if form and form.marker:
        opening = {tokenizer.convert_tokens_to_ids(form.marker): 100}
        assert calls(logit_bias=opening, **one) == [("f", {"a": "é}"})]

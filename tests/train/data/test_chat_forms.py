"""Alpaca's, ShareGPT's and OpenAI's records, in training and in generation."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from chats import chat, chat_model, write_records
from helpers import opened

import transformer as tj
from train import Recipe
from train.data.corpus import Corpus
from train.data.documents import INSTRUCTIONS, read_prompts
from train.data.read import Reading
from train.data.vocabulary import byte_tokenizer

TEMPLATE = (
    "{% if tools %}T{{ tools | tojson }}{% endif %}{% if enable_thinking is false %}N{% endif %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<close>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
MODEL = chat_model(TEMPLATE, max_len=256)
FUNCTION = {"name": "add", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "add", "arguments": '{"a": 1}'}
WITH_TOOLS = f'T{json.dumps(TOOLS)}user:Q<close>assistant:add{{"a": 1}}<close>tool:1<close>assistant:A<close>'
ASK, ANSWER = chat("Q", "A")


def written(path, tokenizer=MODEL.tokenizer):
    return tokenizer.decode(Corpus([str(path)], Reading()).tokens(tokenizer).shards[0])


def openai(call, role="tool"):
    return [ASK, {"role": "assistant", "content": None, **call}, {"role": role, "content": "1"}, ANSWER]


FORMS = [
    {"messages": openai({"tool_calls": [{"id": "c", "type": "function", "function": CALL}]}), "tools": TOOLS},
    {"messages": openai({"tool_calls": [{"function": CALL | {"arguments": {"a": 1}}}]}), "tools": json.dumps(TOOLS)},
    {"messages": openai({"function_call": CALL}, role="function"), "functions": [FUNCTION]},
]


@pytest.mark.parametrize("record", FORMS)
def test_tool_calls_are_trained_and_prompted_with_their_arguments_parsed(tmp_path, record):
    assert written(write_records(tmp_path / "a.jsonl", [record])) == WITH_TOOLS
    tools = record.get("tools", record.get("functions"))
    prompt = MODEL.encode_prompt(record["messages"][:-1], tools=tools)
    assert MODEL.tokenizer.decode(prompt) == WITH_TOOLS.removesuffix("A<close>")


def test_sharegpts_function_call_is_a_tool_call(tmp_path):
    call = json.dumps({"name": "add", "arguments": {"a": 1}})
    turns = zip(("human", "function_call", "observation", "gpt"), ("Q", call, "1", "A"), strict=True)
    record = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": json.dumps([FUNCTION])}
    assert written(write_records(tmp_path / "a.jsonl", [record])) == WITH_TOOLS


def test_parquet_gives_no_call_the_arguments_of_another(tmp_path):
    calls = [{"tool_calls": [{"function": {"name": "f", "arguments": {name: 1}}}]} for name in "ab"]
    table = pyarrow.Table.from_pylist([{"messages": openai(call)} for call in calls])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert 'f{"a": 1}' in written(tmp_path / "a.parquet") and "null" not in written(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"instruction": "Q", "input": "more", "output": "A"}, chat("Q\n\nmore", "A")),
        ({"instruction": "Q", "input": "", "output": "A"}, chat("Q", "A")),
        ({"prompt": "Q", "response": "A"}, chat("Q", "A")),
        ({"system": "S", "prompt": "Q", "completion": "A"}, chat("Q", "A", system="S")),
        ({"system_prompt": "S", "question": "Q", "answer": "A"}, chat("Q", "A", system="S")),
    ],
)
def test_an_instruction_is_a_chat_or_with_no_template_a_pair(tmp_path, record, messages):
    path = write_records(tmp_path / "a.jsonl", [record])
    assert written(path) == "".join(f"{each['role']}:{each['content']}<close>" for each in messages)
    prompt = "\n\n".join(each["content"] for each in messages[:-1])
    tokens = Corpus([str(path)], Reading()).tokens(byte_tokenizer(False))
    assert tokens.shards[0].tolist() == [*prompt.encode(), *b"A", 256] and tokens.answers.tolist() == [len(prompt)]
    ((_, asked),), ((_, plain),) = (read_prompts(Corpus([str(path)], Reading()).tables(), has) for has in (True, False))
    assert asked.messages == messages[:-1] and plain == prompt


def test_a_developers_text_parts_and_a_refusal_reach_the_template():
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be "}, {"type": "text", "text": "so"}]},
        {"role": "assistant", "content": None, "refusal": "No"},
    ]
    text = MODEL.tokenizer.decode(MODEL.encode_prompt(messages, enable_thinking=False))
    assert text == "Nsystem:Be so<close>assistant:No<close>assistant:"
    with pytest.raises(tj.UserError, match="arguments that are not valid JSON"):
        MODEL.encode_prompt(openai({"function_call": CALL | {"arguments": "{a"}}))


def test_an_unread_field_of_prose_is_named(tmp_path):
    record = {"id": "a b", "prompt": "Q", "messages": [ASK, ANSWER], "background": "It was a dark night."}
    with pytest.warns(UserWarning, match="Only 'messages' is read .* and not 'background'\\. "):
        written(write_records(tmp_path / "a.jsonl", [record]))


def test_a_preferences_input_and_tools_reach_the_template(tmp_path):
    MODEL.save(tmp_path / "model")
    record = {"prompt": "Q", "input": "more", "tools": TOOLS, "chosen": "A", "rejected": "B"}
    data = write_records(tmp_path / "a.jsonl", [record])
    _, data, _ = opened(Recipe(init=tmp_path / "model", objective="preference", data=data, val_fraction=0))
    chosen = MODEL.tokenizer.decode(data.examples.rows[0]["tokens"][0])
    assert chosen == f"T{json.dumps(TOOLS)}user:Q\n\nmore<close>assistant:A"


@pytest.mark.slow
def test_generate_keeps_each_records_fields_and_gives_it_its_own_tools(cli, tmp_path):
    MODEL.save(tmp_path / "model")
    records = [{"id": 7, "messages": [ASK, ANSWER], "tools": TOOLS}, {"id": 8, "messages": [ASK], "tools": None}]
    data, flags = write_records(tmp_path / "a.jsonl", records), ["--max-new-tokens", 4, "--no-enable-thinking"]
    lines = cli("generate", tmp_path / "model", "--data", data, "--json", "--temperature", 0, *flags).out.splitlines()
    for record, line in zip(records, map(json.loads, lines), strict=True):
        (reply,) = MODEL.generate(
            [[ASK]], tools=record["tools"], enable_thinking=False, max_new_tokens=4, temperature=0
        )
        assert line == record | {"text": reply.text, "tokens": reply.tokens, "stop_reason": reply.stop_reason}


@pytest.mark.parametrize("fields", INSTRUCTIONS)
def test_generation_asks_what_training_asks(tmp_path, fields):
    path = write_records(tmp_path / "a.jsonl", [dict(zip(fields, ("Q", "A longer answer"), strict=True))])
    ((_, prompt),) = read_prompts(Corpus([str(path)], Reading()).tables(), has_template=True)
    assert prompt.messages == [ASK] and written(path) == "user:Q<close>assistant:A longer answer<close>"

"""Decoding, chat templates, and the cost of both."""

import re

import numpy as np
import pytest
from helpers import byte_model, scripted
from hypothesis import given
from hypothesis import strategies as st
from tiny_tokenizers import BYTE_LEVEL, LLAMA, OLD_LLAMA, SORTS, WORDS, in_transformers, library

import transformer as tj
from transformer.inference.streaming import TextStream

TEXTS = st.lists(st.sampled_from([*WORDS, "한한", "😀한"]), min_size=1, max_size=30).map("".join)
BYTES = st.lists(st.sampled_from([b"a", b"\x80", b"\xff", b"\xf0\x9f", *map(str.encode, "é한😀\ufffd")]), max_size=40)


def streamed(tokenizer, prompt, tokens, stops=()):
    stream, pieces = TextStream(tokenizer, prompt, stops), []
    for number, token in enumerate(tokens, 1):
        if not stream.stopped:
            pieces.append(stream.add([token], last=number == len(tokens)))
    return pieces


def check_reply(tokenizer, prompt, ids, decode):
    expected = decode(ids)[len(decode(prompt)) :]
    assert "".join(streamed(tokenizer, prompt, ids[len(prompt) :])) == expected
    assert TextStream(tokenizer, prompt, ()).add(ids[len(prompt) :], last=True) == expected


@given(TEXTS, TEXTS)
def test_a_reply_is_the_rest_of_the_whole_text(prompt, reply):
    for tokenizer in SORTS:
        backend = library(tokenizer)
        first, rest = (backend.encode(text, add_special_tokens=False).ids for text in (prompt, reply))
        check_reply(tokenizer, first, first + rest, lambda ids, b=backend: b.decode(ids, skip_special_tokens=False))


@pytest.mark.parity
@pytest.mark.parametrize("tokenizer", SORTS)
def test_replies_match_transformers(tokenizer):
    theirs, rng = in_transformers(tokenizer), np.random.default_rng(0)
    for _ in range(500):
        first, rest = (theirs.encode("".join(rng.choice([*WORDS, "한한한"], 12))) for _ in range(2))
        check_reply(tokenizer, first, first + rest, lambda ids: theirs.decode(ids, clean_up_tokenization_spaces=False))


@given(BYTES, st.integers(0, 200))
def test_stray_bytes_damage_no_character(parts, place):
    data = b"".join(parts) + b"."
    cut = place % len(data)  # perhaps inside a character, which then belongs to the reply
    expected = data.decode(errors="ignore").removeprefix(data[:cut].decode(errors="ignore"))
    for tokenizer, ids in ((LLAMA, [3 + byte for byte in data]), (byte_model().tokenizer, list(data))):
        assert tokenizer.decode(ids).replace("\ufffd", "") == data.decode(errors="ignore").replace("\ufffd", "")
        reply = "".join(streamed(tokenizer, ids[:cut], ids[cut:]))
        assert reply.replace("\ufffd", "") == expected.replace("\ufffd", "")
        assert "".join(streamed(tokenizer, [], ids)) == tokenizer.decode(ids)


@given(TEXTS, st.lists(st.sampled_from(["한한", " the", "een", "s.", "😀", "\n ", "  i"]), min_size=1, max_size=3))
def test_stop_strings_cut_where_a_search_of_the_whole_text_does(text, stops):
    ids, expected = BYTE_LEVEL.encode(text), text
    for count in range(len(ids), 0, -1):
        so_far = library(BYTE_LEVEL).decode(ids[:count])
        if found := re.search("|".join(map(re.escape, stops)), so_far):
            expected = so_far[: found.start()]
    assert "".join(streamed(BYTE_LEVEL, [], ids, stops)) == expected


def test_byte_fallback_through_generate_and_stream():
    prompt = LLAMA.encode("한한한", add_special=True)
    written = [3 + byte for byte in "한한".encode()]
    script = scripted(bytes(len(prompt) - 1).decode() + "한한")
    params = script.params
    params["head"]["tokens"] = np.roll(np.pad(params["head"]["tokens"], ((0, 143), (0, 0))), 3, 0)
    params["embed"]["tokens"] = np.zeros((400, 64), np.float32)
    model = tj.Model(params, script.config.replace(vocab_size=400), LLAMA)
    (reply,) = model.generate("한한한", temperature=0, max_new_tokens=6)
    assert (reply.tokens, reply.text) == (written, "한한")
    assert list(model.stream("한한한", temperature=0, max_new_tokens=5)) == ["한", "\ufffd\ufffd"]


@pytest.mark.parametrize("unit", ["한".encode(), b"\x80", b"ab"])
def test_ten_times_the_reply_decodes_ten_times_the_tokens(unit, monkeypatch):
    work, decode = [], LLAMA.decode
    monkeypatch.setattr(LLAMA, "decode", lambda ids: work.append(len(ids)) or decode(ids))

    def cost(repeats):
        work.clear()
        streamed(LLAMA, [1], [3 + byte for byte in unit * repeats], ["abc"])
        return sum(work)

    assert cost(600) < 12 * cost(60)


def with_template(tokenizer, template, **settings):
    return tj.Tokenizer(tokenizer.definition, tokenizer.settings | {"chat_template": template} | settings)


CHAT = [
    {"role": "system", "content": "the <grass> é", "name": None},
    {"role": "assistant", "content": None, "tool_calls": [{"b": "é<", "a": 1}], "reasoning": "green"},
    {"role": "user", "content": " is "},
]
TEMPLATES = {
    "{% for m in messages %}\n  {% generation %}{{ m.role }}{% endgeneration %}{% endfor %}": "systemassistantuser",
    "{{ tools is not none }} {{ documents is none }} {{ add_generation_prompt }}": "False True True",
    "{{ unk_token }}{{ bos_token }}{{ pad_token is defined }}{{ image_token }}": "<unk><s>False</s>",
    "{{ messages[1].tool_calls[0] | tojson }}": '{"b": "é<", "a": 1}',
    "{{ messages[1].tool_calls[0] | tojson(true, sort_keys=true, separators=(',', ':')) }}": '{"a":1,"b":"\\u00e9<"}',
    "{{ messages[1].thinking }} {{ messages[1].reasoning_content }} {{ 'name' in messages[0] }}": "green green False",
    "{% set n = namespace(i=0) %}{% for m in messages %}{% set n.i = 1 %}{% break %}{% endfor %}{{ n.i }}\n": "1",
    "{{ strftime_now('%%') }}{{ dict(a=1).a }}{{ dict.fromkeys('ab') | length }}": "%12",
    "{{ messages[2].content | trim }}": "is",
}


@pytest.mark.parametrize(("template", "text"), TEMPLATES.items())
def test_what_a_template_can_use(template, text):
    ours = with_template(LLAMA, template, image_token="</s>")
    assert ours.encode_chat(CHAT) == library(LLAMA).encode(text, add_special_tokens=False).ids


@pytest.mark.parity
@pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, LLAMA, OLD_LLAMA])
def test_templates_match_transformers(tokenizer):
    for template in TEMPLATES:
        ours = with_template(tokenizer, template, image_token=tokenizer.role("eos_token"))
        expected = in_transformers(ours).apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        assert ours.encode_chat(CHAT) == expected, template


@given(TEXTS, st.sampled_from([LLAMA, OLD_LLAMA]))
def test_a_typed_special_token_changes_no_other_token_of_a_chat(text, tokenizer):
    ours = with_template(tokenizer, "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}Answer")

    def chat(middle):
        return ours.encode_chat([{"role": "user", "content": f"{text}{middle}\ufdd0{text}"}] * 2)

    # Both are spelled in bytes, and they differ in one.
    assert chat("<unk>") == [3 + ord(">") if i == 3 + ord("}") else i for i in chat("<unk}")]


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([{"role": "user"}], "Message 1 has no 'content'"),
        ([{"role": "user", "content": None}], "no 'content'"),
        ([{"role": "user", "content": "a"}, {"content": "b"}], "Message 2 has no 'role'"),
        (["a", {"role": "user", "content": "a"}], "Message 1 is a str"),
        ([{"role": "user", "content": 5}], "5 as its 'content', which is not a string"),
        ([{"role": "user", "content": b"a"}], "which is not a string"),
        ([{"role": "User", "content": "a"}], "wrote nothing"),
        ([{"role": "user", "content": [{"type": "image", "url": "a"}]}], "image"),
    ],
)
def test_a_malformed_message_is_named(messages, problem):
    model = byte_model()
    model.tokenizer.settings["chat_template"] = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(tj.UserError, match=problem):
        model.generate([messages])

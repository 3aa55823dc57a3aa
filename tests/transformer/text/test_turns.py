"""A conversation's training tokens are those of generation, with any kind of template."""

import pytest
from chats import FORGETFUL, HEADED, JOINING, LATE_SYSTEM, RENAMING, SPACED, chat, with_template
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_tokenizers import BYTE_LEVEL, LLAMA, OLD_LLAMA, WORDS

from transformer import UserError
from transformer.text.turns import encode_turns

TEMPLATES = (HEADED, FORGETFUL, RENAMING, SPACED, LATE_SYSTEM, JOINING)
TOKENIZERS = [with_template(sort, template) for sort in (BYTE_LEVEL, LLAMA, OLD_LLAMA) for template in TEMPLATES]
TEXTS = st.lists(st.sampled_from([*WORDS, "|", "<close>", "</s>"]), max_size=4).map("".join)


def shown(tokenizer, messages):
    """Each example's text, with braces around what is scored."""
    texts = []
    for example in encode_turns(tokenizer, messages):
        text, done = "", 0
        for start, stop in example.answers:
            before, until, through = (tokenizer.decode(example.ids[:end]) for end in (done, start, stop))
            text, done = f"{text}{until[len(before) :]}{{{through[len(until) :]}}}", stop
        assert done == len(example.ids) and example.scored.sum() == sum(b - a for a, b in example.answers)
        texts.append(text)
    return texts


@settings(max_examples=15)
@given(st.lists(TEXTS, min_size=2, max_size=6), st.none() | TEXTS)
def test_each_answer_follows_the_tokens_that_generation_feeds_and_ends_where_it_stops(texts, system):
    messages = chat(*texts, system=system)
    turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    for tokenizer in TOKENIZERS:
        found = [(each.ids, *span) for each in encode_turns(tokenizer, messages) for span in each.answers]
        for number, (ids, start, stop) in zip(turns, found, strict=True):
            assert ids[:start] == tokenizer.encode_chat(messages[:number])
            assert ids[stop - 1] in tokenizer.end_ids
            assert not set(ids[start : stop - 1]) & set(tokenizer.special_ids.values())
            assert tokenizer.decode(ids[start : stop - 1]).strip() == messages[number]["content"].strip()


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            HEADED,
            [
                "<open>system\nS<close>\n<open>user\nq<close>\n<open>assistant\n{hm|green <close>}\n"
                "<open>user\nr<close>\n<open>assistant\n{grass<close>}"
            ],
        ),
        (
            FORGETFUL,
            [
                "<open>system\nS<close>\n<open>user\nq<close>\n<open>assistant\n{hm|green <close>}",
                "<open>system\nS<close>\n<open>user\nq<close>\n<open>assistant\ngreen <close>\n"
                "<open>user\nr<close>\n<open>assistant\n{grass<close>}",
            ],
        ),
        (
            RENAMING,
            [
                "<s><open>user\nS. q<close>\n<open>model\n{hm|green<close>}\n"
                "<open>user\nr<close>\n<open>model\n{grass<close>}"
            ],
        ),
        (SPACED, ["<s>[Q] S [A]<s>[Q] q [A]{ hm|green </s>}<s>[Q] r [A]{ grass </s>}"]),
        (LATE_SYSTEM, ["[Q]Sq[A]{hm|green </s>}", "[Q]q[A]hm|green </s>[Q]Sr[A]{grass</s>}"]),
    ],
)
def test_only_the_answers_are_scored(template, expected):
    assert (
        shown(with_template(LLAMA, template), chat("q", "hm|green ", "r", "grass", "unanswered", system="S"))
        == expected
    )


@pytest.mark.parametrize("sort", [BYTE_LEVEL, LLAMA, OLD_LLAMA])
def test_no_token_spans_the_end_of_a_header(sort):
    tokenizer = with_template(sort, JOINING)
    (example,) = encode_turns(tokenizer, chat("q", "green"))
    text = f"user: q{sort.role('eos_token')}assistant: green{sort.role('eos_token')}"
    whole = tokenizer.encode(text, parse_special=True)
    assert example.ids != whole and tokenizer.decode(example.ids) == tokenizer.decode(whole)


def test_an_opening_answer_is_scored_and_one_of_weight_0_is_not():
    messages = chat("", "Hi", "q", "wrong", "r", "right")[1:]
    messages[2]["weight"] = 0
    assert shown(with_template(LLAMA, RENAMING), messages) == [
        "<s><open>model\n{Hi<close>}\n<open>user\nq<close>\n<open>model\nwrong<close>\n"
        "<open>user\nr<close>\n<open>model\n{right<close>}"
    ]


def test_the_next_header_may_be_the_end_token():
    template = "{% for m in messages %}{{ '<close>' if m.role == 'user' else '<open>' }}{{ m.content }}{% endfor %}"
    tokenizer = with_template(LLAMA, template + "{{ '<open>' if add_generation_prompt }}")
    assert shown(tokenizer, chat("q", "a", "r", "b")) == ["<close>q<open>{a<close>}r<open>{b<close>}"]


def test_an_end_token_at_which_generation_goes_on_gets_a_notice():
    with pytest.warns(UserWarning, match="<close>, at which generation does not stop"):
        (text,) = shown(with_template(LLAMA, HEADED, ends=()), chat("q", "a"))
    assert text.endswith("{a<close>}")


@pytest.mark.parametrize(
    ("template", "more", "problem"),
    [
        (HEADED.replace("<open>assistant\n", "<open>assistant\nthink:"), {}, "cannot be trained as generation would"),
        (JOINING.replace("{{ eos_token }}", "\n"), {}, "no end token after message 2"),
        (HEADED, {"tool_calls": [{"name": "f"}]}, "has tool_calls, which"),
    ],
)
def test_what_generation_could_not_write_is_refused(template, more, problem):
    question, answer = chat("q", "a")
    with pytest.raises(UserError, match=problem):
        encode_turns(with_template(LLAMA, template), [question, answer | more])

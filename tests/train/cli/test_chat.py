"""`transformer chat`, and the cache that it keeps."""

import io
import os
import pty
import select
import signal
import subprocess

import pytest
from chats import HEADED, LATE_SYSTEM, chat, chat_model
from helpers import byte_model, command

import transformer as tj
from transformer.inference import programs
from transformer.inference.conversation import Conversation

SAMPLING = dict(max_new_tokens=6, seed=3, top_k=20)
BRIEF = "{% for m in messages %}{{ m.content }}<close>{% endfor %}"


def lettered(template=BRIEF, **changes):
    """It writes only ASCII, so that a reply's text gives its tokens back."""
    model = chat_model(template, tie_embeddings=False, **changes)
    table = model.params["head"]["tokens"]
    model.params["head"]["tokens"] = table.at[:33].set(0).at[127:].set(0) * 3
    return model


def replies_of(model, questions, system=None, **settings):
    """By `generate`, on the whole history each time."""
    texts = []
    for question in questions:
        texts.append(question)
        texts.append(model.generate([chat(*texts, system=system)], **settings)[0].text)
    return texts[1::2]


@pytest.fixture
def kept(monkeypatch):
    """For each prefill, how many tokens stay in the cache, and how many it has room for."""
    seen, compiled = [], programs.compiled_prefill

    def watched(*key):
        def read(params, past, prompt, lengths, shared, edits):
            seen.append((min(int(shared[0]), int(past.cache.length[0])), past.cache.capacity))
            return compiled(*key)(params, past, prompt, lengths, shared, edits)

        return read

    monkeypatch.setattr(programs, "compiled_prefill", watched)
    monkeypatch.setattr(programs, "roomy_size", lambda config, rows: 32)
    return seen


@pytest.mark.slow
def test_replies_are_those_of_generate_and_only_new_tokens_are_read(kept):
    model, questions = lettered(max_len=64), ["Hello there", "Why", "x" * 19]
    conversation = Conversation(model.decoder(**SAMPLING), None, pytest.fail)
    assert ["".join(conversation.reply(text)) for text in questions] == replies_of(model, questions, **SAMPLING)
    assert kept[1:3] == [(12 + 5, 32), (23 + 5, 64)]  # the last prompt and its reply, but for the token never fed

    # Were the earlier tokens read again, spoiling their values would change nothing.
    conversation = Conversation(model.decoder(**SAMPLING), None, pytest.fail)
    "".join(conversation.reply("Hello there"))
    state = conversation.decoder.kept.past
    ((keys, values),) = state.cache.layers
    object.__setattr__(state.cache, "layers", ((keys, values.at[:, :, 0].set(float("nan"))),))
    with pytest.raises(tj.UserError, match="NaN"):
        "".join(conversation.reply("Why"))


def test_a_full_context_drops_the_oldest_turns_and_keeps_the_system_text():
    model, notices = lettered(max_len=64), []
    conversation = Conversation(model.decoder(**SAMPLING), "Be so", notices.append)
    texts = []
    for question in ["a" * 14, "b" * 12, "c" * 10]:
        texts += [question, "".join(conversation.reply(question))]
    assert notices == ["The context of 64 tokens is full, so the oldest 2 messages are forgotten."]
    assert texts[-1] == model.generate([chat(*texts[2:-1], system="Be so")], **SAMPLING)[0].text
    with pytest.raises(tj.UserError, match="prompt of 77 tokens"):
        next(conversation.reply("d" * 70))
    assert conversation.turns == chat(*texts[2:])


def test_a_stopped_reply_counts_as_far_as_it_was_shown():
    model = lettered(max_len=64)
    conversation = Conversation(model.decoder(**SAMPLING), None, pytest.fail)
    pieces = conversation.reply("Hello")
    shown = next(pieces) + next(pieces)
    pieces.close()
    assert "".join(conversation.reply("Go")) == model.generate([chat("Hello", shown, "Go")], **SAMPLING)[0].text


def test_piped_lines_are_messages(cli, monkeypatch, tmp_path):
    model = lettered(max_len=64)
    model.save(tmp_path / "model")

    def piped(data, status=0):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8"))
        flags = ["--system", "Be so", "--max-new-tokens", 6, "--seed", 3, "--top-k", 20]
        return cli("chat", tmp_path / "model", *flags, status=status)

    printed = piped("\ufeffHé\r\n\r\nWhy".encode())
    assert printed.out.splitlines() == replies_of(model, ["Hé", "Why"], "Be so", **SAMPLING)
    assert printed.err.count("cut short") == 2
    assert "Line 2 of the input is not utf-8" in piped(b"\nH\xe9\n", status=2).err


def test_a_model_without_a_template_is_refused_at_once(cli, tmp_path):
    byte_model().save(tmp_path / "model")
    assert "no chat template" in cli("chat", tmp_path / "model", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize("template", [HEADED, LATE_SYSTEM])
def test_the_cache_serves_a_mesh_windows_and_a_template_that_rewrites_turns(template, tmp_path):
    chat_model(template, positions="rotary", window=(9, None), num_layers=2).save(tmp_path / "model")
    model = tj.load(tmp_path / "model", mesh=tj.make_mesh(4, 1, 2) if template is HEADED else None)
    conversation, questions = Conversation(model.decoder(**SAMPLING), "Be so", pytest.fail), ["Hi", "Why"]
    assert ["".join(conversation.reply(text)) for text in questions] == replies_of(
        model, questions, "Be so", **SAMPLING
    )


@pytest.mark.slow
def test_in_a_terminal_ctrl_c_stops_a_reply_ctrl_d_leaves_and_escapes_stay_text(tmp_path):
    model = chat_model(BRIEF, max_len=2**14, positions="rotary", tie_embeddings=False, norm="layer")
    model.params["final_norm"]["scale"] *= 0
    model.params["head"]["tokens"] = (model.params["head"]["tokens"] * 0).at[27].set(model.params["final_norm"]["bias"])
    model.save(tmp_path / "model")
    ours, theirs = pty.openpty()
    words = command("chat", tmp_path / "model", "--temperature", 0, "--max-new-tokens", 8000)
    process = subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "dumb"})

    def until(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096)
        return seen

    try:
        until(b"> ")
        for _ in range(2):
            os.write(ours, b"Hi\n")
            seen = until(b"\\x1b")
            process.send_signal(signal.SIGINT)
            seen += until(b"> ")
            assert b"\x1b" not in seen and b"cut short" not in seen
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)

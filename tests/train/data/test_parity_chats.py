"""Chats against transformers, with a published model and tokenizer."""

import json
import os
import shutil

import pytest
from chats import HEADED, chat, write_records

from train.data.vocabulary import fetch_tokenizer
from transformer.convert.hf import hub
from transformer.text.turns import encode_turns

pytestmark = pytest.mark.parity
NAME = "HuggingFaceTB/SmolLM2-135M"
TEMPLATE = HEADED.replace("<open>", "<|im_start|>").replace("<close>", "<|im_end|>")
CHATS = [
    chat("Who are you?", "I am a parrot.", "And 2+2?", "It is 4. "),
    chat("Olá!", "Bom dia 😀", system="Be brief."),
]


def test_tokens_mask_and_loss_are_those_of_transformers(cli, tmp_path):
    import torch
    import transformers

    folder = tmp_path / "model"
    shutil.copytree(hub.download(NAME, ["*.json", "*.safetensors"]), folder, copy_function=os.symlink)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").write_text('{"eos_token_id": 2}')  # <|im_end|>
    theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), fetch_tokenizer(str(folder))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    total = count = 0
    for messages in CHATS:
        ids = theirs.apply_chat_template(messages)["input_ids"]
        labels = [-100] * len(ids)
        for number in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
            start = len(theirs.apply_chat_template(messages[:number], add_generation_prompt=True)["input_ids"])
            stop = ids.index(2, start) + 1
            labels[start:stop] = ids[start:stop]
        (example,) = encode_turns(ours, messages)
        assert example.ids == ids[:-1]  # all but the last line break
        assert example.scored.tolist() == [label >= 0 for label in labels[:-1]]
        with torch.no_grad():
            loss = model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        total, count = total + loss * example.scored.sum(), count + example.scored.sum()

    data = write_records(tmp_path / "chats.jsonl", [{"messages": each} for each in CHATS])
    result = json.loads(cli("eval", folder, "--data", data, "--dtype", "float32", "--json").out)
    assert result["tokens"] == count and result["loss"] == pytest.approx(total / count, abs=1e-4)

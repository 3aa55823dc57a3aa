"""Searches and rules against transformers' generate."""

import pytest
from folders import edit_json
from helpers import byte_model

import transformer as tj

pytestmark = pytest.mark.parity

ENDS = list(range(250, 257))  # many, so that a random model ends at many lengths
PROMPTS = ["a", "hello hello", "abcab", "z z"]
SEARCH = dict(num_beams=3)
SETTINGS = [
    SEARCH,
    SEARCH | dict(length_penalty=0.0),
    SEARCH | dict(length_penalty=-1.0),
    SEARCH | dict(length_penalty=2.0),
    SEARCH | dict(length_penalty=2.0, early_stopping=True),
    SEARCH | dict(length_penalty=1.5, early_stopping="never"),
    SEARCH | dict(repetition_penalty=1.5),
    SEARCH | dict(no_repeat_ngram_size=2, min_length=14, forced_eos_token_id=256),
    dict(repetition_penalty=1.5),
    dict(repetition_penalty=0.3),
    dict(repetition_penalty=0.3, no_repeat_ngram_size=3),
    dict(no_repeat_ngram_size=1, min_new_tokens=9, forced_eos_token_id=256),
]
BART = dict(encoder_layers=1, start_token=1, norm_position="post", final_norm=False, embed_norm=True, head="biased")


@pytest.mark.parametrize("changes", [{}, BART], ids=["GPT-2", "BART"])
def test_a_folders_settings_give_transformers_tokens(changes, tmp_path):
    import torch
    import transformers

    model = byte_model(num_layers=1, **changes)
    model.params["embed"]["tokens"] = model.params["embed"]["tokens"].at[250:].multiply(1.5)
    model.save(folder := tmp_path / "hf", format="hf")
    edit_json(folder / "generation_config.json", eos_token_id=ENDS, pad_token_id=256, max_length=22)
    model = tj.load(folder)
    kind = transformers.AutoModelForSeq2SeqLM if changes else transformers.AutoModelForCausalLM
    theirs, usual, found = kind.from_pretrained(folder), model.details["generation"], []

    for settings in SETTINGS:
        if changes and "forced_eos_token_id" in settings:
            settings = settings | dict(forced_bos_token_id=5)
        model.details["generation"] = usual | settings
        expected = []
        for prompt in PROMPTS:
            ids = theirs.generate(torch.tensor([[*prompt.encode()]]), **settings)[0].tolist()
            expected.append(ids[1 if changes else len(prompt) :])
        assert [reply.tokens for reply in model.generate(PROMPTS)] == expected, settings
        found.append(str(expected))
    assert len(set(found)) > len(SETTINGS) // 2  # the settings matter to this model


@pytest.mark.parametrize("beams", [1, 4])
def test_t5_small_gives_transformers_text(beams):
    import transformers

    name = "google-t5/t5-small"
    texts = [
        "translate English to German: The house is wonderful.",
        "translate English to French: We sat on a stone and watched the boats go down the river.",
        "summarize: The tower is 324 metres tall, about the same height as an 81-storey building. It is in Paris.",
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    ids = theirs.generate(**tokenizer(texts, return_tensors="pt", padding=True), num_beams=beams, max_new_tokens=32)
    replies = tj.load(name).generate(texts, beams=beams, temperature=0, max_new_tokens=32)
    expected = tokenizer.batch_decode(ids, skip_special_tokens=True)
    assert [reply.text for reply in replies] == expected

"""The preference objective: its records, its tokens and its loss. TRL is the reference."""

import json
import math

import jax
import numpy as np
import pytest
import reference
from folders import make_folder
from helpers import byte_model, close, losses, random_params, same_bits, unoptimised

import transformer as tj
from train import Recipe, fit
from train.data.read import Reading, Source
from train.data.tally import tally, unnoted
from train.tasks.preference import Preference
from train.trainer import Trainer
from transformer.functional import head_loss

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
ASK, YES, NO = (
    {"role": role, "content": text} for role, text in (("user", "Q"), ("assistant", "yes"), ("assistant", "no"))
)
PLAIN = [
    {"prompt": "The grass is", "chosen": " green in 2024.", "rejected": " playing"},
    {"prompt": "the gr", "chosen": "een", "rejected": "ass is green, the grass is 12"},
    {"prompt": "Café: ", "chosen": "the grass", "rejected": "é"},
]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


TASK = Preference(Recipe(objective="preference", init="any", preference_beta=0.3))


def read(tmp_path, *records, **reading):
    return list(TASK.examples(Source([str(write(tmp_path / "a.jsonl", records))], Reading(**reading)), unnoted))


def encode(examples, model, limit):
    """Each example's tokens, and the rows of those that have any."""
    TASK.bind(model, limit)
    with tally() as note:
        for example in examples:
            example.target = TASK.target(example, note)
    kept = [example for example in examples if example.target is not None]
    return [example.target for example in examples], TASK._rows(TASK.encode(kept, limit, unnoted))


def shared_gpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
        {"chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": "Q", "chosen": [ASK, YES], "rejected": [ASK, NO], "messages": [ASK, YES]},
        {"prompt": "Q", "chosen": [YES], "rejected": NO},
        {"Prompt": json.dumps([ASK]), "Chosen": str(YES), "Rejected": "no"},
        {"conversations": [shared_gpt(ASK)], "chosen": shared_gpt(YES), "rejected": shared_gpt(NO)},
        {"instruction": "Q", "input": "", "chosen": "yes", "rejected": "no"},
        {"system": "", "question": "Q", "chosen": "yes", "rejected": "no"},
    ],
)
def test_every_form_of_a_chat_reads_alike(tmp_path, record):
    (found,) = read(tmp_path, record)
    assert (found.texts[0].messages, *found.texts[1:]) == ([ASK], YES, NO)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "chosen": "a"}, "has no 'rejected'"),
        ({"prompt": "Q", "chosen": None, "rejected": "b"}, "'chosen' is null"),
        ({"prompt": "Q", "chosen": True, "rejected": "b"}, "expected text"),
        ({"query": "Q", "chosen": "a", "rejected": "b"}, "no prompt.*--text-field from: query"),
        ({"chosen": [YES], "rejected": [NO]}, "no prompt"),
        ({"chosen": [ASK], "rejected": [ASK, NO]}, "must end with the assistant's"),
        ({"chosen": [ASK, YES], "rejected": [ASK, NO, ASK, NO]}, "differ before their last"),
        ({"prompt": [ASK, YES], "chosen": [YES], "rejected": [NO]}, "prompt ends with the assistant's"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, record, message):
    with pytest.raises(tj.UserError, match=rf"a\.jsonl, line 2.*{message}"):
        read(tmp_path, PLAIN[0], record)


def test_what_is_cut_or_skipped_is_counted(tmp_path):
    texts = [("ab", "c", "d"), ("ab", "c", "defgh"), ("abcdef", "g", "h"), ("a", "b", "b"), ("ab", "cdefg", "d")]
    found = read(
        tmp_path, *(dict(zip(("q", "chosen", "rejected"), each, strict=True)) for each in texts), text_field="q"
    )
    with pytest.warns(UserWarning, match="record") as notices:
        encoded, _ = encode(found, byte_model(), 5)
    cut, crowded, same = (str(notice.message) for notice in notices)
    assert (same[:1], same[-7:], crowded[:1], crowded[-7:]) == ("1", "line 4.", "1", "line 3.")
    assert cut.startswith("2 records have an answer cut")
    assert [each and (len(each.chosen), len(each.rejected)) for each in encoded] == [(4, 4), (4, 5), None, None, (5, 4)]


def test_the_loss_is_the_formula_in_chunks_and_beside_a_filler(tmp_path, monkeypatch):
    monkeypatch.setattr(head_loss, "CPU_LOGITS", 257 * 8)
    model = byte_model(num_layers=1)
    config, other = model.config, random_params(model.config, seed=1)
    encoded, rows = encode(read(tmp_path, *PLAIN), model, 64)

    def reward(ids, prompt):
        policy, before = (reference.log_probs(params, ids, config)[prompt - 1 :] for params in (model.params, other))
        return 0.3 * (policy - before).sum()

    rewards = np.array([[reward(ids, each.prompt) for ids in each[1:]] for each in encoded])
    margins = rewards[:, 0] - rewards[:, 1]
    batch = rows.batch(np.array([0, -1, 1, 2]), 40)
    loss, metrics = jax.jit(lambda params: TASK.loss(params, batch, config, None))(model.params | {"reference": other})
    close(loss, np.logaddexp(0, -margins).mean(), 1e-4)
    expected = {"reward_accuracy": margins > 0, "reward_margin": margins, "chosen_reward": rewards[:, 0]}
    close(metrics, {name: values.mean() for name, values in expected.items()}, 1e-4)


@pytest.mark.parity
@pytest.mark.filterwarnings("ignore")
def test_tokens_loss_and_gradient_are_trls(tmp_path):
    import datasets
    import transformers
    import trl

    special = dict(bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=TEMPLATE)
    folder = make_folder(tmp_path / "policy", "llama", "llama", tokenizer_class="PreTrainedTokenizerFast", **special)
    model = tj.load(folder)
    other = jax.tree.map(lambda a, b: a + 0.1 * (b - a), model.params, random_params(model.config, seed=1))
    tj.Model(other, model.config).save(tmp_path / "reference", format="hf")
    implicit = [{side: each["prompt"] + each[side] for side in ("chosen", "rejected")} for each in PLAIN]
    chats = [{"prompt": [ASK], "chosen": [YES], "rejected": [NO]}]
    chats.append({"prompt": [ASK, NO, ASK], "chosen": [NO], "rejected": [YES]})
    settings = trl.DPOConfig(str(tmp_path / "trl"), beta=0.3, max_length=48, report_to="none", use_cpu=True, bf16=False)

    def loss_of(params, batch):
        return TASK.loss(params | {"reference": other}, batch, model.config, None)

    gradient = jax.jit(jax.value_and_grad(loss_of, has_aux=True))
    long = [PLAIN[0], PLAIN[1], PLAIN[2] | {"rejected": "the grass 한 " * 30}]
    for records in (long, implicit, chats):
        policy, before = map(transformers.AutoModelForCausalLM.from_pretrained, (folder, tmp_path / "reference"))
        trainer = trl.DPOTrainer(
            policy,
            before,
            args=settings,
            train_dataset=datasets.Dataset.from_list(records),
            processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        )
        encoded, rows = encode(read(tmp_path, *records), model, 48)
        for ours, theirs in zip(encoded, trainer.train_dataset, strict=True):
            sides = [(theirs["prompt_ids"] + theirs[f"{side}_ids"])[:48] for side in ("chosen", "rejected")]
            assert [ours.prompt, ours.chosen.tolist(), ours.rejected.tolist()] == [len(theirs["prompt_ids"]), *sides]

        expected = trainer.compute_loss(policy.train(), trainer.data_collator(list(trainer.train_dataset)))
        expected.backward()
        with unoptimised():
            index = np.array([0, 1, 2 if len(records) == 3 else -1])
            (loss, metrics), grads = gradient(model.params, rows.batch(index, 48))
        logged = trainer._metrics["train"]
        assert abs(expected.item() - math.log(2)) > 0.01
        close(loss, expected.item(), 1e-4)
        close(
            [metrics[name] for name in ("reward_accuracy", "reward_margin", "chosen_reward")],
            [logged[f"rewards/{name}"][-1] for name in ("accuracies", "margins", "chosen")],
            1e-4,
        )
        close(grads["head"]["tokens"], policy.lm_head.weight.grad.numpy(), 1e-4)
        close(grads["embed"]["tokens"], policy.model.embed_tokens.weight.grad.numpy(), 1e-4)


@pytest.fixture
def tuning(tmp_path):
    byte_model(num_layers=1).save(tmp_path / "base")
    records = [{"prompt": f"{n} is", "chosen": " good", "rejected": f" bad{'!' * (n % 3)}"} for n in range(33)]
    return Recipe(
        data=write(tmp_path / "a.jsonl", records),
        init=tmp_path / "base",
        objective="preference",
        epochs=2,
        log_every=1,
        optimizer={"learning_rate": 1e-2, "warmup_steps": 1},
    )


def stop(row):
    if row["step"] == 3:
        raise KeyboardInterrupt


@pytest.mark.slow
def test_it_learns_and_resumes_with_its_first_reference(tuning, tmp_path):
    unbroken = fit(tuning)
    close(unbroken.metrics[0]["loss"], math.log(2))
    assert unbroken.step == 8 and unbroken.val_loss < 0.4 and unbroken.val_metrics["reward_accuracy"] == 1
    fit(tuning.replace(out=tmp_path / "run"), on_metrics=stop)
    (tmp_path / "base").rename(tmp_path / "gone")
    resumed = fit(tuning.replace(out=tmp_path / "run"))
    assert same_bits(resumed.model.params, unbroken.model.params) and losses(resumed.metrics) == losses(
        unbroken.metrics
    )
    with pytest.raises(tj.UserError, match=r"preference_beta: was 0\.1, now 0\.5"):
        fit(tuning.replace(out=tmp_path / "run", preference_beta=0.5))
    (tmp_path / "run/checkpoints/8").rename(tmp_path / "alone")
    assert same_bits(tj.load(tmp_path / "alone").params, unbroken.model.params)


@pytest.mark.slow
def test_with_lora_the_reference_is_the_frozen_weights_on_any_mesh(tuning):
    tuning = tuning.replace(lora_rank=2)
    trainer = Trainer(tuning)
    state, frozen = trainer.new_state()
    params = trainer.functions._params(state["weights"], frozen)
    held = {id(x) for x in jax.tree.leaves(params["blocks"] | params["embed"] | params["final_norm"])}
    assert same_bits(frozen, byte_model(num_layers=1).params)
    assert {id(x) for x in jax.tree.leaves(params["reference"])} <= held

    usual, spread = fit(tuning), fit(tuning.replace(mesh=dict(data=2, fsdp=2, tensor=2), micro_batches=2))
    assert usual.val_loss < 0.6
    close(*([[row["loss"] for row in run.metrics], run.val_loss] for run in (usual, spread)), 1e-4)

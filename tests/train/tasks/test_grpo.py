"""GRPO: its prompts, its reward, its loss and whole runs. NumPy and TRL are the references."""

import asyncio
import json
import math

import jax
import numpy as np
import pytest
import reference
from folders import make_folder
from helpers import byte_model, close, metrics, random_params, same_bits, unoptimised

import transformer as tj
from train import Recipe, fit
from train.data.rollouts import Rollouts
from train.tasks.base import choose_task
from train.tasks.custom import Custom
from train.tasks.grpo import advantages_of
from train.trainer import Trainer
from transformer.functional import head_loss
from transformer.inference.completions import Completion
from transformer.text.tokenizer import Tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
RECORDS = [{"prompt": f"{'so ' * (n % 3)}{n}?", "answer": n} for n in range(20)]


def ascii_share(completions, **fields):
    return [sum(map(str.isascii, text)) / 4 for text in completions]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def tuning(tmp_path):
    model = byte_model(num_layers=1)
    model.tokenizer = Tokenizer(model.tokenizer.definition, model.tokenizer.settings | {"chat_template": TEMPLATE})
    model.save(tmp_path / "base")
    data = write(tmp_path / "prompts.jsonl", RECORDS)
    return Recipe(
        init=tmp_path / "base", data=data, objective="grpo", generations=4, batch_size=16, max_new_tokens=4, steps=6,
        val_fraction=0.2, optimizer={"learning_rate": 0.05, "warmup_steps": 1},
    )  # fmt: skip


def rewarded(recipe, reward, texts=("x", "yy")):
    """The rewards of made-up replies to the first prompts."""
    task = Trainer(recipe, Custom(reward=reward)).task.built_in
    examples = [each.example for each in task.owners[: len(texts)]]
    return task.reward(examples, [Completion(text, list(text.encode()), "eos") for text in texts]).tolist()


def test_the_reward_gets_texts_for_texts_and_messages_for_messages(tuning, tmp_path):
    seen = []

    def reward(prompts, completions, **fields):
        seen.append((prompts, completions, fields))
        return np.ones(len(prompts))

    ask = [{"role": "user", "content": "hi"}]
    records = [{"prompt": "a", "answer": 1}, {"prompt": ask, "level": [2]}, {"prompt": "b", "system": "s"}]
    rewarded(tuning.replace(data=write(tmp_path / "a.jsonl", records), val_fraction=0), reward, "xyz")
    fields = {"answer": [1, None, None], "level": [None, [2], None], "system": [None, None, "s"]}
    assert seen == [(["a", ask, "b"], ["x", [{"role": "assistant", "content": "y"}], "z"], fields)]


def test_a_reward_gets_only_what_it_names(tuning):
    async def later(completion_ids, answer):
        return [len(ids) + wanted for ids, wanted in zip(completion_ids, answer, strict=True)]

    async def in_a_notebook():
        return rewarded(tuning, later)

    assert asyncio.run(in_a_notebook()) == [1, 3]
    assert rewarded(tuning, lambda completions: [text == "x" for text in completions]) == [1, 0]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (
            lambda answer: [1 / (n - 1) for n in answer],
            r"line 2: for the completion 'yy'.*ZeroDivisionError.*test_grpo",
        ),
        (lambda answer: [math.nan if n else 0 for n in answer], "line 2: the reward is nan"),
        (lambda answer: [None, 1], "line 1: the reward is None"),
        (lambda answer: ["1", "1"], "line 1: the reward is '1'"),
        (lambda answer: [1], r"returned 1 rewards for 2 completions.*line 1"),
        (lambda answer: 1.0, "returned 1.0 for 2"),
        (lambda solution: [], "takes an argument 'solution'.*fields are: answer"),
        ([len, len], "write one that adds them up"),
        (None, "needs a reward"),
    ],
)
def test_a_bad_reward_is_named_with_its_record(tuning, reward, message):
    with pytest.raises(tj.UserError, match=message):
        rewarded(tuning, reward)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(generations=3), "generations=3 must divide"),
        (dict(generations=1), "2 or more"),
        (dict(max_new_tokens=63), "Lower --max-new-tokens"),
        (dict(objective="preference"), "reward is for the grpo objective"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no effect")
def test_settings_that_cannot_work_are_refused(tuning, changes, message):
    with pytest.raises(tj.UserError, match=message):
        Trainer(tuning.replace(**changes), Custom(reward=ascii_share))


def task_of(config, **settings):
    return choose_task(Recipe(objective="grpo", init="any", max_new_tokens=4, **settings), config)


@pytest.mark.parametrize(
    "model",
    [{}, pytest.param(dict(positions="rotary", window=(3, None), scan=True, remat="full"), marks=pytest.mark.slow)],
)
def test_the_loss_is_the_formula_with_shared_prompts_in_chunks_and_beside_fillers(monkeypatch, model):
    monkeypatch.setattr(head_loss, "CPU_LOGITS", 257 * 3)
    config = byte_model(**model).config
    params, before = random_params(config), random_params(config, seed=1)
    task = task_of(config, generations=2, batch_size=6, kl_penalty=0.3)
    prompts, replies = [[5, 6, 7, 8, 9]] * 2 + [[3]] * 2, [[1, 2, 3, 4], [256], [9, 9], [7, 8, 256]]
    advantages = np.array([1.0, -1, 0.5, 2])
    batch = Rollouts(prompts, replies, (5, 4), advantages).batch(np.arange(6))
    assert task._rows_with_one_prompt(batch, config) == 2

    def logprobs(weights):
        rows = zip(prompts, replies, strict=True)
        return np.concatenate([reference.log_probs(weights, a + b, config)[len(a) - 1 :] for a, b in rows])

    gap = logprobs(before) - logprobs(params)
    kl = np.exp(gap) - gap - 1
    loss, measured = jax.jit(lambda p: task.loss(p, batch, config, None))(params | {"reference": before})
    close([loss, measured["kl"]], [(0.3 * kl - np.repeat(advantages, [4, 1, 2, 3])).mean(), kl.mean()], 1e-4)


@pytest.mark.parity
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("beta", "temperature", "chat"), [(0.0, 1.0, False), (0.2, 0.7, True)])
def test_prompts_advantages_loss_and_gradient_are_trls(tmp_path, beta, temperature, chat):
    import datasets
    import transformers
    import trl

    special = dict(bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=TEMPLATE)
    folder = make_folder(tmp_path / "policy", "llama", "llama", tokenizer_class="PreTrainedTokenizerFast", **special)
    model = tj.load(folder)
    other = jax.tree.map(lambda a, b: a + 0.1 * (b - a), model.params, random_params(model.config, seed=1))
    tj.Model(other, model.config).save(tmp_path / "reference", format="hf")
    texts = ["the grass is green in", "the gr"]
    records = [{"prompt": [{"role": "user", "content": text}] if chat else text} for text in texts]

    def reward(completion_ids, **fields):
        return [sum(ids) % 7 for ids in completion_ids]

    shared = dict(temperature=temperature)
    settings = trl.GRPOConfig(
        str(tmp_path / "trl"), beta=beta, num_generations=4, per_device_train_batch_size=8, max_completion_length=8,
        report_to="none", use_cpu=True, bf16=False, gradient_checkpointing=False, **shared,
    )  # fmt: skip
    trainer = trl.GRPOTrainer(str(folder), reward, settings, datasets.Dataset.from_list(records))
    if beta:
        before = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "reference")
        trainer.ref_model.load_state_dict(before.state_dict())
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    theirs = trainer._generate_and_score_completions([record for record in records for _ in range(4)])
    theirs["completion_mask"][1, 3:] = 0  # as if this reply had ended
    theirs["num_items_in_batch"] = theirs["completion_mask"].sum()
    expected = trainer._compute_loss(trainer.model, theirs)
    expected.backward()
    for weight in trainer.model.parameters():
        weight.data = weight.grad
    trainer.model.save_pretrained(tmp_path / "gradient")

    data = write(tmp_path / "a.jsonl", records)
    recipe = Recipe(init=folder, data=data, objective="grpo", generations=4, batch_size=8, max_new_tokens=8)
    task = Trainer(recipe.replace(val_fraction=0, kl_penalty=beta, **shared), Custom(reward=reward)).task.built_in
    prompts = [each.example.target for each in task.owners for _ in range(4)]
    rows = {
        name: [ids[mask > 0].tolist() for ids, mask in zip(theirs[f"{name}_ids"], theirs[f"{name}_mask"], strict=True)]
        for name in ("prompt", "completion")
    }
    assert [ids.tolist() for ids in prompts] == rows["prompt"]
    advantages = advantages_of(np.reshape(trainer._logs["rewards"]["reward"], (2, 4))).ravel()
    close(advantages, theirs["advantages"].numpy(), 1e-5)

    batch = Rollouts(prompts, rows["completion"], (max(map(len, prompts)), 8), advantages).batch(np.arange(8))
    assert task._rows_with_one_prompt(batch, model.config) == 4
    gradient = jax.value_and_grad(
        lambda p: task.loss(p | {"reference": other}, batch, model.config, None), has_aux=True
    )
    with unoptimised():
        (loss, measured), grads = jax.jit(gradient)(model.params)
    assert abs(expected.item()) > 1e-3
    close([loss, measured["entropy"]], [expected.item(), trainer._metrics["train"]["entropy"][-1]], 1e-5)
    close(grads, tj.load(tmp_path / "gradient").params, 1e-5)


def test_a_reward_model_is_refused_at_once(tuning):
    with pytest.raises(tj.UserError, match="reward must be a function.*got a Model"):
        fit(tuning, reward=tj.load(tuning.init))


@pytest.mark.slow
def test_a_reward_that_never_differs_gets_a_warning(tuning):
    with pytest.warns(UserWarning, match="taught nothing"):
        assert fit(tuning, reward=lambda prompts: [0] * len(prompts)).metrics[-1]["no_signal"] == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*taught nothing")
def test_it_learns_and_a_failing_reward_loses_nothing(tuning, tmp_path):
    tuning = tuning.replace(steps=20, kl_penalty=0.01)
    unbroken = fit(tuning, reward=ascii_share)
    first, last = unbroken.metrics[0], unbroken.metrics[-1]
    assert first["reward"] < 0.7 and last["reward"] > 0.9 and last["val_reward"] == -last["val_loss"] > 0.85
    assert {"reward_std", "reply_length", "entropy", "no_signal", "truncated", "kl"} <= first.keys()
    assert all(ascii_share([each["reply"]]) == [each["reward"]] for each in unbroken.samples)

    calls = []

    def fails_later(completions):
        calls.append(None)
        return [math.nan if len(calls) == 5 else x for x in ascii_share(completions)]

    out = tmp_path / "run"
    with pytest.raises(tj.UserError, match=r"prompts\.jsonl, line \d+: the reward is nan"):
        fit(tuning.replace(out=out), reward=fails_later)
    assert (out / "checkpoints/3").exists() and len(metrics(out)) == 3
    resumed = fit(Recipe.load(out, out=out), reward=ascii_share)
    assert same_bits(resumed.model.params, unbroken.model.params) and resumed.samples == unbroken.samples
    assert [row["reward"] for row in metrics(out)] == [row["reward"] for row in unbroken.metrics]


@pytest.mark.slow
@pytest.mark.parametrize(
    "spread",
    [
        dict(mesh=dict(data=2, fsdp=2, tensor=2), micro_batches=2),
        dict(mesh=dict(data=8), micro_batches=2),
        dict(mesh=dict(data=2, fsdp=2, sequence=2)),
    ],
)
def test_lora_trains_alike_on_any_mesh_and_in_micro_batches(tuning, spread):
    tuning = tuning.replace(steps=3, lora_rank=2, kl_penalty=0.1)
    usual, other = (fit(each, reward=ascii_share) for each in (tuning, tuning.replace(**spread)))
    close(
        *(
            [[row[key] for row in run.metrics] for key in ("loss", "reward", "grad_norm", "kl")]
            for run in (usual, other)
        ),
        1e-3,
    )
    assert usual.metrics[-1]["kl"] > 0


@pytest.mark.slow
def test_the_commands_train_resume_and_score(tuning, tmp_path, cli):
    file, out = tmp_path / "reward.py", tmp_path / "run"
    file.write_text("def reward(prompts, completions, **fields):\n    return [len(set(x)) for x in completions]\n")
    flags = ["--init", tuning.init, "--data", *tuning.data, "--generations", 2, "--max-new-tokens", 4, "--out", out]
    cli(
        "train", "--objective", "grpo", "--reward", file, *flags, "--steps", 2, "--batch-size", 4, "--dtype", "bfloat16"
    )
    assert "pass it again" in cli("train", out, "--steps", 3, status=2).err
    cli("train", out, "--steps", 3, "--reward", file)
    assert [row["step"] for row in metrics(out)] == [1, 2, 3]
    scores = json.loads(cli("eval", out, "--data", *tuning.data, "--reward", file, "--json").out)
    assert scores["records"] == 20 and 1 <= scores["reward"] <= 4
    as_text = cli("eval", out, "--data", *tuning.data, "--text-field", "prompt")
    assert "perplexity" in as_text.out and "add --reward" in as_text.err

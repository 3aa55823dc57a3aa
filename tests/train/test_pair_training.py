"""Training an encoder-decoder, and `eval`, `plan` and `prepare` for one."""

import itertools
import json
import random
import re

import jax
import numpy as np
import pytest
import reference
from helpers import FLAGS, byte_model, close, losses, metrics, recipe, same_bits

import transformer as tj
from train import Recipe, fit
from train.devices.cost import flops_per_token
from train.trainer import Trainer
from transformer.devices import Chip
from transformer.trees import flatten

WORDS = {"a": "x", "bb": "y", "c": "zz", "dd": "ww"}
END = 256


def sentences(count, seed=0):
    """All different, of the 84 that there are."""
    every = [words for size in (1, 2, 3) for words in itertools.product(WORDS, repeat=size)]
    sources = random.Random(seed).sample(every, count)
    return [(" ".join(words), " ".join(map(WORDS.get, words))) for words in sources]


def parallel(folder, name, pairs):
    paths = [folder / f"{name}.en", folder / f"{name}.de"]
    for path, lines in zip(paths, zip(*pairs, strict=True), strict=True):
        path.write_text("\n".join(lines) + "\n")
    return [str(path) for path in paths]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return parallel(tmp_path_factory.mktemp("pairs"), "train", sentences(60))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its weights are large, so that a pair which saw its neighbour would have another loss."""
    model = byte_model(num_layers=1, encoder_layers=1, max_len=24, start_token=7)
    model.save(path := tmp_path_factory.mktemp("base"))
    return str(path)


@pytest.fixture
def one_device(monkeypatch):
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda: first)


def expected_loss(model, pairs):
    """Each pair alone, in float64."""
    scores = []
    for source, target in pairs:
        labels = [*target.encode(), END]
        tokens = np.array([model.config.start_token, *labels[:-1]])
        logits = reference.logits(model.params, tokens, model.config, np.array([*source.encode()]))
        scores += list(np.log(reference.softmax(logits))[np.arange(len(labels)), labels])
    return -np.mean(scores)


def tuning(base, data, **changes):
    return Recipe(init=base, data=data, steps=4, batch_size=8, log_every=1, **changes)


def test_eval_gives_the_loss_of_each_pair_alone(cli, base, data):
    result = json.loads(cli("eval", base, "--data", *data, "--json").out)
    close(result["loss"], expected_loss(tj.load(base), sentences(60)))
    assert (result["pairs"], result["tokens"]) == (60, sum(len(target) + 1 for _, target in sentences(60)))


@pytest.mark.slow
def test_training_gives_the_loss_of_each_pair_alone_on_one_device_and_accumulated_on_a_mesh(base, data, request):
    rows = Trainer(tuning(base, data)).data.train.count
    settings = tuning(base, data).replace(batch_size=8 * rows, optimizer={"learning_rate": 0.03})  # whole epochs
    spread = fit(settings.replace(mesh=dict(data=2, fsdp=2, tensor=2), micro_batches=2, model={"scan": True}))
    request.getfixturevalue("one_device")
    run = fit(settings)
    close(run.metrics[0]["loss"], expected_loss(tj.load(base), sentences(60)[:54]))
    close(run.val_loss, expected_loss(run.model, sentences(60)[54:]))
    close(*([row["loss"] for row in each.metrics] + [each.val_loss] for each in (spread, run)), 1e-4)
    before = flatten(tj.load(base).params)
    assert [path for path, x in flatten(run.model.params).items() if np.array_equal(x, before[path])] == []


@pytest.mark.parity
def test_fine_tuning_t5_begins_at_the_loss_of_transformers(tmp_path, one_device):
    import transformers

    name = "google-t5/t5-small"
    english = ["Good morning.", "Two dogs play in the snow.", " Yes "]
    german = ["Guten Morgen.", "Zwei Hunde spielen im Schnee.", "Ja, natürlich!"]
    sources = [f"translate English to German: {text}" for text in english]
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        sources, text_target=german, padding=True, return_tensors="pt"
    )
    batch["labels"][batch["labels"] == 0] = -100
    expected = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()(**batch).loss.item()

    data = parallel(tmp_path, "train", zip(sources, german, strict=True))
    run = fit(
        Recipe(
            init=name,
            data=data,
            val_fraction=0,
            lora_rank=2,
            steps=1,
            batch_size=1,
            model={"max_len": 48, "scan": True},
        )
    )
    close(run.metrics[0]["loss"], expected, 1e-4)
    total = sum(score.logprob for score in tj.load(name).score(sources, german))
    close(-total / int((batch["labels"] >= 0).sum()), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("splits_tiny_steps")
def test_lora_adapts_the_encoder_and_the_cross_attention(base, data):
    run = fit(tuning(base, data, lora_rank=2).replace(batch_size=11))  # with filler rows
    before = flatten(tj.load(base).params)
    changed = {path for path, x in flatten(run.model.params).items() if not np.array_equal(x, before[path])}
    assert changed == {path for path in before if path.endswith("kernel")}
    assert {"encoder/blocks/attn/q/kernel", "blocks/cross/k/kernel"} <= changed
    close(run.val_loss, expected_loss(run.model, sentences(60)[54:]))


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit_and_only_on_the_same_pairs(cli, data, tmp_path, one_device):
    def interrupt(row):
        if row["step"] == 9:
            raise KeyboardInterrupt

    model = {"encoder_layers": 1, "dropout": 0.2, "vocab_size": 270}
    settings = recipe(data, steps=20, tokenizer="bpe", model=model, eval_every=5)
    whole = fit(settings)
    assert fit(settings.replace(out=tmp_path / "run"), on_metrics=interrupt).step == 9
    with pytest.raises(tj.UserError, match="data: was 60 pairs"):
        fit(settings.replace(out=tmp_path / "run", data=data[::-1]))
    assert "Resuming from step 9" in cli("train", tmp_path / "run").err
    assert losses(metrics(tmp_path / "run")) == losses(whole.metrics)
    assert same_bits(tj.load(tmp_path / "run").params, whole.model.params)


@pytest.mark.slow
def test_an_accelerators_gradient_by_layer_is_stacked_again_in_the_encoder_too(base, data, one_device):
    trainer = Trainer(tuning(base, data))
    trainer.functions.chip = Chip("gpu", "9.0")
    weights = trainer.functions.abstract["weights"]
    _, grads = jax.eval_shape(trainer.functions.gradient, weights, None, trainer.batch(0), jax.random.key(0))
    assert jax.tree.map(np.shape, grads) == jax.tree.map(np.shape, weights)


def test_other_widths_of_a_row_make_another_run(base, tmp_path):
    data = parallel(tmp_path, "long", [(f"long source {n}", "x") for n in range(9)])
    narrow, wide = (Trainer(tuning(base, data, model={"max_len": length})) for length in (16, 24))
    assert narrow.length == wide.length and narrow.data.identity != wide.data.identity


@pytest.mark.slow
def test_the_translate_recipe_learns_and_score_and_generate_see_its_tokens(cli, tmp_path, one_device):
    def records(name, pairs):
        (tmp_path / name).write_text("\n".join(json.dumps({"en": source, "de": target}) for source, target in pairs))
        return tmp_path / name

    pairs, out = sentences(24, seed=1), tmp_path / "run"  # it need only learn them by heart
    held_out = [pair for pair in sentences(84) if pair not in pairs][:8]
    files = ["--data", records("a.jsonl", pairs * 5), "--val-data", records("b.jsonl", held_out)]
    shape = "--model.d-model 32 --model.d-ff 64 --model.num-layers 1 --model.encoder-layers 1 --model.max-len 32"
    settings = "--source-field en --target-field de --tokenizer byte --model.vocab-size 257 --model.dropout 0"
    words = (
        f"{shape} {settings} --steps 250 --batch-size 4 --optimizer.name adamw --optimizer.learning-rate 0.01".split()
    )
    printed = cli("train", "translate", *files, *words, "--out", out)
    assert f"Sample:\nSource: {held_out[0][0]}\nOutput: " in printed.out and "% padding" in printed.err

    model, loss = tj.load(out), metrics(out)[-1]["val_loss"]
    sources, targets = map(list, zip(*pairs, strict=True))
    assert [each.text for each in model.generate(sources, max_new_tokens=12, temperature=0)] == targets
    scored = cli("eval", out, "--data", tmp_path / "b.jsonl", "--json")
    assert "with --source-field en." in scored.err and "with --target-field de." in scored.err
    close(json.loads(scored.out)["loss"], loss)
    wrong = list(zip(sources, targets[::-1], strict=True))  # their loss is large, and shows every token
    total = sum(score.logprob for score in model.score(sources, targets[::-1]))
    result = json.loads(cli("eval", out, "--data", *parallel(tmp_path, "wrong", wrong), "--json").out)
    close([result["loss"], -total / result["tokens"]], [expected_loss(model, wrong)] * 2, 1e-4)


def test_plan_counts_the_encoder(cli):
    plan = json.loads(cli("plan", "translate", "--json").out)
    config = Recipe.load("translate").model
    assert plan["parameters"] == sum(plan["parameters_by_part"].values()) == tj.count_params(config)
    assert (
        plan["parameters_by_part"]["encoder feed-forward"] == config.encoder_layers * 2 * config.d_model * config.d_ff
    )


@pytest.mark.slow
def test_plan_compiles_the_step_with_the_vocabulary_of_the_pairs(cli, data, tmp_path):
    words = ["--data", *data, *FLAGS, "--model.encoder-layers", 1, "--hlo", tmp_path / "step.txt", "--json"]
    plan = json.loads(cli("plan", *words).out)
    assert plan["method"] == "compiler" and plan["weights"]["embed/tokens"]["shape"] == [len("abcd wxyz") + 1, 16]


def test_flops_count_each_side_by_its_own_length():
    config = tj.Config(vocab_size=100, d_model=8, num_layers=2, encoder_layers=3)
    source, target, square = 32, 16, 8 * 8
    products = source * (3 * 12 + 2 * 2) * square + target * (2 * 14 * square + 100 * 8)
    scores = 3 * source * source + 2 * target * (target + source)
    assert flops_per_token(config, target, source) * target == 6 * products + 12 * 8 * scores


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train translate", "needs pairs, and there is no --data"),
        ("train translate --data {prepared}", "holds tokens, and an encoder-decoder model reads pairs"),
        ("train translate --data {records} --objective next_token", "learns from pairs"),
        ("train translate --data {records} --model.causal false", "pairs objective"),
        ("train --data {records} --objective pairs", "needs an encoder"),
        ("train --data {records} --source-field source", "this model has no encoder"),
        ("train --data {records}", "holds sources and targets"),
        ("prepare --data {records}", "which only `train` and `eval` of an encoder-decoder read"),
        ("eval {base} --data {corpus}", "plain text, and an encoder-decoder needs pairs"),
        ("eval {base} --data {corpus} --last-word", "needs a decoder alone"),
        ("eval {base} --data {records} --window 25", "--window must be from 1 to the model's context, 24"),
    ],
)
def test_mistakes_get_one_message(cli, base, corpus, tmp_path, words, message):
    (records := tmp_path / "a.jsonl").write_text('{"source": "a", "target": "b"}\n' * 2)
    if "prepared" in words:
        cli("prepare", "--data", corpus, "--out", tmp_path / "prepared")
    words = words.format(base=base, corpus=corpus, records=records, prepared=tmp_path / "prepared").split()
    out = [] if words[0] == "eval" else ["--out", tmp_path / "out"]
    assert re.search(f"error: .*{re.escape(message)}", cli(*words, *out, status=2).err)
    assert not (tmp_path / "out").exists()

"""What a caller of `fit` brings: metrics, extra weights and validation. Also parts' losses, and a new objective."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from helpers import SMALL, byte_model, close, metrics, python, random_params, random_tokens, recipe, same_bits

import train
import transformer as tj
from train import fit
from train.recipe.objectives import OBJECTIVES, Objective
from train.tasks.custom import Custom
from train.tasks.language import NextToken
from train.trainer import Trainer

CONFIG = SMALL.replace(max_len=8, num_layers=1)
CLASSIFIER = {"classifier": {"w": tj.Weight((16, 2)), "b": np.float32([0.5, -0.5])}}
slow = pytest.mark.slow
WAYS = [
    pytest.param({"micro_batches": 2, "mesh": {"fsdp": 4, "tensor": 2}}, id="micro-batches on a mesh"),
    pytest.param({"model": {"scan": True, "remat": "full"}, "mesh": {"data": 8}}, id="scan and remat", marks=slow),
    pytest.param({"model": {"scan": False, "remat": "dots"}, "micro_batches": 8}, id="a row at a time", marks=slow),
]


def labelled(step, rows=8):
    tokens = random_tokens((rows, 8), seed=step)
    return {"tokens": tokens, "label": tokens[:, -1] % 2}


def class_logits(params, tokens, config, key=None):
    hidden = tj.forward(params, tokens, config, logits=None, dropout_key=key).hidden
    return hidden[:, -1] @ params["classifier"]["w"] + params["classifier"]["b"]


def classify(params, batch, config, key):
    logits = class_logits(params, batch["tokens"], config, key)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()
    return loss, {"accuracy": (logits.argmax(-1) == batch["label"]).mean()}


def settings(**changes):
    return train.Recipe(model=CONFIG, steps=6, log_every=1, optimizer={"learning_rate": 1e-2}).replace(**changes)


def fit_classifier(recipe, **options):
    return fit(recipe, **{"loss": classify, "batches": labelled, "extra_weights": CLASSIFIER} | options)


def interrupt_at(step):
    def interrupt(row):
        if row["step"] == step:
            raise KeyboardInterrupt

    return interrupt


def without_speed(rows):
    return [{name: x for name, x in row.items() if name != "tokens_per_second"} for row in rows]


@slow
@pytest.mark.parametrize("way", WAYS)
def test_a_classifier_trains_validates_and_resumes_bit_for_bit(way, tmp_path, capsys):
    held_out = [labelled(100, rows=8), labelled(101, rows=3)]  # 3 rows split over no mesh
    plan = settings(model={"dropout": 0.1}, eval_every=3).replace(**way)
    unbroken = fit_classifier(plan, val_batches=iter(held_out))
    assert "step 3: validation loss" in (printed := capsys.readouterr().err) and ", accuracy 0." in printed
    assert fit_classifier(plan.replace(out=tmp_path), val_batches=held_out, on_metrics=interrupt_at(2)).step == 2
    run = fit_classifier(plan.replace(out=tmp_path), val_batches=held_out)
    stored = tj.load(tmp_path).params, train.load_extra_weights(tmp_path)
    assert same_bits(stored, (unbroken.model.params, unbroken.extra_weights))
    assert same_bits(run.extra_weights, stored[1]) and not same_bits(
        stored[1], train.load_extra_weights(tmp_path, step=2)
    )
    assert without_speed(metrics(tmp_path)) == without_speed(unbroken.metrics)

    whole = jax.tree.map(lambda *x: np.concatenate(x), *held_out)
    loss, scores = classify(stored[0] | stored[1], whole, CONFIG, None)
    close([run.val_loss, run.metrics[-1]["val_accuracy"]], [loss, scores["accuracy"]])

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("accuracy")
    assert [event.value for event in events] == [row["accuracy"] for row in run.metrics]
    with pytest.raises(tj.UserError, match="own val_batches: was hash"):
        fit_classifier(plan.replace(out=tmp_path), val_batches=held_out[:1])
    with pytest.raises(tj.UserError, match=r"extra_weights.other: was None, now \[\]"):
        fit_classifier(plan.replace(out=tmp_path), val_batches=held_out, extra_weights=CLASSIFIER | {"other": 1.0})


def test_extra_weights_start_as_given_and_are_sharded_with_their_moments():
    bias = jnp.array([0.5, -0.5])
    weights = {"classifier": CLASSIFIER["classifier"] | {"b": bias}}
    trainer = Trainer(settings(mesh={"fsdp": 8}), Custom(loss=classify, batches=labelled, extra_weights=weights))
    state, _ = trainer.new_state()
    assert same_bits(state["weights"]["classifier"]["b"], bias)
    matrices = [x for x in jax.tree.leaves(state) if x.shape == (16, 2)]
    assert [x.addressable_shards[0].data.shape for x in matrices] == [(2, 2)] * 3


@slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_extra_weights_train_beside_lora(tmp_path, optimizer):
    base = byte_model(num_layers=1)
    base.save(tmp_path / "base")
    plan = train.Recipe(init=tmp_path / "base", lora_rank=2, steps=4, log_every=1)
    plan = plan.replace(optimizer={"name": optimizer, "learning_rate": 1e-2, "beta2": 0.9})
    held_out = [labelled(100)]
    unbroken = fit_classifier(plan, val_batches=held_out)
    fit_classifier(plan.replace(out=tmp_path / "run"), val_batches=held_out, on_metrics=interrupt_at(2))
    run = fit_classifier(plan.replace(out=tmp_path / "run"), val_batches=held_out)
    model, extra = tj.load(run.out), train.load_extra_weights(run.out)
    assert same_bits((run.model.params, extra), (unbroken.model.params, unbroken.extra_weights))
    assert same_bits(model.params["embed"], base.params["embed"])
    assert not same_bits(extra["classifier"]["b"], CLASSIFIER["classifier"]["b"])
    close(run.val_loss, classify(model.params | extra, held_out[0], model.config, None)[0])  # "b" is no adapter's
    with pytest.raises(tj.UserError, match="holds no extra weights"):
        train.load_extra_weights(tmp_path / "base")


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_metrics_are_means_over_counted_targets(way):
    targets = np.where(np.arange(8) < np.array([0, 0, 0, 0, 1, 3, 8, 8])[:, None], random_tokens((8, 8)), -1)
    targets[0, :2] = 18

    def loss(params, batch, config, key):
        counted = batch["targets"] >= 0
        mean = jnp.where(counted, batch["targets"], 0).sum() / counted.sum()  # NaN where nothing counts
        return tj.language_model_loss(params, batch, config, key), {"target": mean, "constant": 2}

    batch = {"tokens": random_tokens((8, 8)), "targets": targets}
    (row,) = fit(settings(steps=1).replace(**way), loss=loss, batches=lambda step: batch).metrics
    close([row["target"], row["constant"]], [targets[targets >= 0].mean(), 2])


@pytest.mark.slow
def test_own_validation_keeps_the_best_checkpoint(tmp_path):
    scores, seen = iter([3.0, 1.0, float("nan"), 2.0]), []

    def validate(params, config):
        seen.append(jax.device_get(params["classifier"]))
        return next(scores), {"calls": len(seen)}

    plan = settings(out=tmp_path, steps=4, eval_every=1, keep_checkpoints=1)
    options = {"validate": validate, "val_batches": [labelled(100)]}
    fit_classifier(plan, on_metrics=interrupt_at(2), **options)
    run = fit_classifier(plan, **options)
    assert [(row["val_loss"], row["val_calls"]) for row in run.metrics] == [(3, 1), (1, 2), (None, 3), (2, 4)]
    assert {"val_batch_loss", "val_accuracy"} < run.metrics[0].keys()
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["2", "4"]
    assert same_bits(train.load_extra_weights(tmp_path, step="best")["classifier"], seen[1])


def returning(result):
    return {"loss": lambda params, batch, config, key: result}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (returning((1.0, {"grad_norm": 1.0})), "'grad_norm', which is logged already"),
        (returning((1.0, {"val_loss": 1.0})), "logged|Leave out"),
        (returning((1.0, {"right": np.ones(3)})), r"'right' must be one number, got an array of shape \(3,\)"),
        (returning((1.0, 2.0)), "or .number, dict of metrics., got a tuple"),
        (returning(np.ones(3)), "Take the mean"),
        ({"loss": None}, "Nothing would read extra_weights"),
        ({"extra_weights": {"head": tj.Weight((2,))}}, "another name"),
        ({"extra_weights": {"a/b": 1.0}}, "without a slash"),
        ({"extra_weights": {"ids": np.arange(3)}}, "ids must be a Weight, an array of floats"),
        ({"val_batches": labelled(0)}, "Wrap one as"),
        ({"val_batches": []}, "is empty"),
        ({"val_batches": [labelled(0) | {"label": [0]}]}, "Validation batch 0 has"),
        ({"validate": [labelled(0)]}, "must be a function"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(tj.UserError, match=message):
        fit_classifier(settings(), **options)


def penalised(name):
    def apply(params, x, config, call):
        call.add_loss(name, jnp.square(x).mean() + jnp.square(params["up"]["kernel"]).sum())
        return tj.FEED_FORWARD.apply(params, x, config, call)

    return tj.Part("penalised", tj.FEED_FORWARD.weights, apply)


@slow
@pytest.mark.parametrize("way", WAYS)
def test_a_parts_loss_is_trained_on_and_logged_and_left_out_of_validation(way, tmp_path):
    config = CONFIG.replace(num_layers=2, feed_forward_part=penalised("size"))
    params = random_params(config)
    tj.Model(params, config).save(tmp_path)
    batch = {"tokens": random_tokens((8, 8)), "targets": random_tokens((8, 8), seed=1)}
    plan = train.Recipe(init=tmp_path, steps=1, model={"feed_forward_part": config.feed_forward_part}).replace(**way)
    run = fit(plan, batches=lambda step: batch, val_batches=[batch], optimizer=optax.sgd(0.1))

    def terms(params):
        out = tj.forward(params, batch["tokens"], config)
        cross_entropy = tj.cross_entropy(out.logits, batch["targets"])
        return cross_entropy + out.losses["size"], [cross_entropy, out.losses["size"]]

    (total, each), grads = jax.jit(jax.value_and_grad(terms, has_aux=True))(params)
    close([run.metrics[0][name] for name in ("loss", "cross_entropy", "size")], [total, *each])
    close(run.model.params, jax.tree.map(lambda p, g: p - 0.1 * g, params, grads))
    close(run.val_loss, jax.jit(terms)(run.model.params)[1][0])


@pytest.mark.usefixtures("splits_tiny_steps")
def test_a_parts_loss_meets_no_filler_rows_and_takes_no_name_of_ours(corpus):
    quiet = tj.Part("quiet", tj.FEED_FORWARD.weights, tj.FEED_FORWARD.apply)
    for part, fillers in ((quiet, True), (penalised("size"), False)):
        layout = Trainer(recipe(corpus, batch_size=11, model={"feed_forward_part": part})).layout
        assert (layout.rows < 0).any() == fillers
    with pytest.raises(tj.UserError, match="add_loss names a metric 'loss'"):
        fit(recipe(corpus, model={"feed_forward_part": penalised("loss")}))


def test_eval_leaves_out_a_parts_loss(cli, tmp_path):
    plain = byte_model(num_layers=1)
    tj.Model(plain.params, plain.config.replace(feed_forward_part=penalised("size")), plain.tokenizer).save(
        tmp_path / "m"
    )
    (tmp_path / "parts.py").write_text(f"from {__name__} import penalised\npart = penalised('size')")
    (tmp_path / "text.txt").write_text("The cat")
    printed = cli("eval", tmp_path / "m", "--data", tmp_path / "text.txt", "--parts", tmp_path / "parts.py", "--json")
    close(json.loads(printed.out)["loss"], -reference.log_probs(plain.params, list(b"The cat"), plain.config).mean())


class Probe(NextToken):
    """Is the next token number 3? It has its own weights, loss, and a metric that is no mean."""

    def extra_weights(self, config):
        return {"probe": tj.Weight((config.d_model,))}

    def loss(self, params, batch, config, key):
        logits = tj.forward(params, batch["tokens"], config, logits=None).hidden @ params["probe"]
        counted, truth = batch["targets"] >= 0, batch["targets"] == 3
        losses = optax.sigmoid_binary_cross_entropy(logits, truth)
        return jnp.where(counted, losses, 0).sum() / counted.sum().clip(1), {"share": truth.sum() / counted.sum()}

    def val_loss(self, params, batch, config):
        return self.loss(params, batch, config, None)

    def validate(self, outputs):
        means = super().validate(outputs)
        return {"loss": means["loss"], "odds": means["share"] / (1 - means["share"])}


@slow
def test_a_new_objective_needs_only_its_class(corpus, tmp_path, monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "next_token", Objective(f"{__name__}:Probe"))
    run = fit(recipe(corpus, objective="next_token", out=tmp_path, batch_size=16, micro_batches=2))
    ids = np.array(run.model.tokenizer.encode(corpus.read_text()))
    share = np.mean(ids[int(len(ids) * 0.9) + 1 :] == 3)
    assert run.metrics[-1]["val_odds"] == pytest.approx(share / (1 - share), rel=1e-5)
    assert run.val_loss < run.metrics[0]["loss"] and same_bits(train.load_extra_weights(tmp_path), run.extra_weights)


@slow
def test_fit_leaves_its_process_as_it_was(corpus, tmp_path):
    code = f"""
import os, signal, threading, warnings
del os.environ["JAX_COMPILATION_CACHE_DIR"]
import jax, tensorboard.summary.writer.record_writer, tokenizers, train.loop
from orbax.checkpoint import v1
from jax._src import compilation_cache
from transformer import runtime

def forbidden(): raise AssertionError("the allocator was changed")
runtime.keep_freed_memory, train.process.LARGE_SCRATCH = forbidden, 0
compilation_cache.zstandard = "untouched"

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(jax.config.values), handlers, list(warnings.filters), dict(os.environ), compilation_cache.zstandard

recipe = train.Recipe(data={str(corpus)!r}, out={str(tmp_path)!r}, steps=1, model=dict(num_layers=1, d_model=16))
before = state()
train.fit(recipe)
print([(old, new) for old, new in zip(before, state()) if old != new])
"""
    assert python(code) == "[]"


def smoothed(params, batch, config, key):
    logits = class_logits(params, batch["tokens"], config, key)
    return optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(batch["label"], 2), 0.1)).mean()


@slow
def test_changed_code_is_refused_and_the_same_code_resumes_on_another_mesh(tmp_path):
    plan, adam = settings(out=tmp_path), optax.adam(0.1)
    fit_classifier(plan, optimizer=adam, on_metrics=interrupt_at(2))
    late_change = optax.adam(optax.piecewise_constant_schedule(0.1, {6: 0.1}))
    for optimizer in (optax.adam(1e-5), optax.adamw(0.1, weight_decay=0.1), late_change):
        with pytest.raises(tj.UserError, match="your own optimizer: on a fixed probe"):
            fit_classifier(plan, optimizer=optimizer)
    for change in ({"loss": smoothed}, {"batches": lambda step: labelled(step + 1)}):
        with pytest.raises(tj.UserError, match="your own loss or batches: on a fixed probe"):
            fit_classifier(plan, optimizer=adam, **change)
    moved = plan.replace(micro_batches=2, mesh={"fsdp": 4, "tensor": 2})
    assert fit_classifier(moved, optimizer=optax.adam(0.1), loss=lambda *given: classify(*given)).step == 6
    assert fit_classifier(plan.replace(steps=8), optimizer=optax.adam(0.05)).step == 8


@slow
def test_batches_that_never_repeat_still_resume(tmp_path):
    numbers = iter(range(100))
    for stop in (2, 6):
        run = fit_classifier(
            settings(out=tmp_path), batches=lambda _: labelled(next(numbers)), on_metrics=interrupt_at(stop)
        )
    assert [row["step"] for row in run.metrics] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("model", [{}, pytest.param({"scan": True, "remat": "full"}, marks=slow)])
def test_a_loss_that_drops_the_balancing_loss_is_refused(model):
    def loss(params, batch, config, key, counted):
        out = tj.forward(params, batch["tokens"], config)
        return out.logits.mean() + counted * sum(out.losses.values()) if counted else (out.logits.mean(), out.losses)

    def lower(counted, **changes):
        own = Custom(loss=lambda *given: loss(*given, counted), batches=labelled)
        trainer = Trainer(settings(model={"num_experts": 4} | model | changes), own)
        return trainer._lower(trainer.batch(0))

    with pytest.raises(tj.UserError, match=r"'balance'.*loss \+= sum\(out.losses.values\(\)\)"):
        lower(counted=0)
    assert lower(counted=1) and lower(counted=0, balance_weight=0.0)


@slow
@pytest.mark.parametrize("format", ["orbax", "hf"])
def test_an_export_keeps_the_extra_weights(format, tmp_path, cli):
    run = fit_classifier(settings(out=tmp_path / "run", steps=2))
    cli("export", run.out, "--format", format, "--out", tmp_path / "out")
    assert same_bits(train.load_extra_weights(tmp_path / "out"), run.extra_weights)
    assert same_bits(tj.load(tmp_path / "out").params, run.model.params)

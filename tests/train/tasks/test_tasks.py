"""classify, tag, span and contrastive: what they read, what they refuse, and whole runs."""

import json

import jax
import numpy as np
import pytest
from folders import make_folder
from helpers import close, losses, normal, opened, same_bits
from task_files import RECORDS, labelled, pairs, questions, tagged, write_records

import transformer as tj
from train import Recipe, fit
from train.tasks.contrastive import Contrastive, rivals
from train.tasks.examples import Encoded, Example
from train.tasks.tag import later_tags
from train.trainer import Trainer

BEST_BY = {"classify": "f1", "tag": "f1", "span": "f1", "contrastive": "mrr"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("tasks") / "base", "bert", "bert")


@pytest.fixture
def recipe_for(base, tmp_path):
    def make(objective, records, val=None, **changes):
        files = {"data": write_records(tmp_path / "a.jsonl", records)}
        if val is not None:
            files["val_data"] = write_records(tmp_path / "b.jsonl", val)
        return Recipe(init=base, objective=objective, **files).replace(**changes)

    return make


def labels_of(data):
    return np.stack([row["labels"] for row in data.examples.rows])


def relabelled(label, count=30):
    return [record | {"label": label(number)} for number, record in enumerate(labelled(count))]


@pytest.mark.parametrize(
    ("label", "head", "names", "best_by"),
    [
        (lambda n: n % 2, "classifier", ("0", "1"), "f1"),
        (lambda n: ["b", "a"][: n % 3], "multilabel", ("a", "b"), "f1"),
        (lambda n: n / 7, "regression", ("score",), None),
    ],
)
def test_the_labels_choose_the_head(recipe_for, label, head, names, best_by):
    objective, _, initial = opened(recipe_for("classify", relabelled(label)))
    assert (initial.config.head, initial.config.labels, objective.best_by) == (head, names, best_by)


def test_named_labels_keep_their_meaning_under_a_head_in_another_order(recipe_for, base, tmp_path):
    model = tj.load(base)
    config = model.config.replace(head="classifier", labels=("good", "bad"))
    tj.Model(tj.init_params(jax.random.key(0), config), config, model.tokenizer).save(tmp_path / "tuned")
    recipe = recipe_for("auto", relabelled(lambda n: n % 2), init=tmp_path / "tuned", model={"labels": "bad,good"})
    with pytest.warns(UserWarning, match="0 is 'bad', 1 is 'good'"):
        _, data, initial = opened(recipe)
    assert [initial.config.labels[index] for index in labels_of(data)[:2]] == ["bad", "good"]


def test_validation_is_fair_and_an_epoch_is_whole_in_a_sorted_file(recipe_for):
    _, data, _ = opened(recipe_for("classify", labelled(300)))
    for sample in (data.val, data.val[:9]):
        assert np.mean(labels_of(data)[sample]) == pytest.approx(1 / 3)
    batches = [data.rows(0, 32, step, np.arange(32)) for step in range(data.epoch_steps)]
    seen = [tuple(row[mask]) for batch in batches for row, mask in zip(batch["tokens"], batch["mask"], strict=True)]
    assert sorted(filter(None, seen)) == sorted(tuple(data.examples.rows[index]["tokens"]) for index in data.train)
    assert len(data.train) == 270 and not np.isin(data.val, data.train).any()


BAD = [
    ("classify", [*labelled(3), {"text": "a", "label": "#REF!"}], None, r"line 4: the label is a spreadsheet error"),
    ("classify", labelled(9), [{"text": "a", "label": "blue"}], r"b\.jsonl, record 1: the label 'blue' is not"),
    ("classify", labelled(9)[:3], None, r"only one class.*a\.jsonl, line 1"),
    ("tag", [*tagged(2), {"tokens": ["a", "b"], "tags": ["O"]}], None, r"line 3: there are 2 words and 1 tag"),
    ("tag", tagged(2), [{"tokens": ["a"], "tags": ["B-X"]}], r"b\.jsonl, record 1: the tag 'B-X' is not"),
    ("span", [*questions(1), questions(1)[0] | {"context": "a"}], None, r"line 2: the answer 'green grass' is not in"),
    ("contrastive", [each | {"label": 0} for each in pairs(3)], None, "No pair is a match"),
    ("contrastive", [each | {"positive": "a"} for each in pairs(9)], None, "too few different matches"),
    (
        "contrastive",
        pairs(3),
        [pairs(1)[0] | {"negative": "a"}],
        r"mixes pairs, scored pairs or triples.*b\.jsonl, record 1",
    ),
    ("contrastive", [{"premise": "a", "hypothesis": "e", "label": n} for n in range(3)], None, "classes of inference"),
]


@pytest.mark.parametrize(("objective", "records", "val", "message"), BAD)
def test_bad_records_are_refused(recipe_for, objective, records, val, message):
    with pytest.raises(tj.UserError, match=message):
        opened(recipe_for(objective, records, val))


@pytest.mark.parametrize(("objective", "field"), [("classify", "text"), ("contrastive", "positive")])
def test_cut_texts_are_counted(recipe_for, objective, field):
    records = RECORDS[objective](9)
    records[4][field] = "the " * 30
    with pytest.warns(UserWarning, match=r"1 text was cut to fit 24 tokens.*line 5"):
        opened(recipe_for(objective, records, val_fraction=0, model={"max_len": 24}))


def test_each_word_is_learnt_once_across_windows_and_its_pieces_continue_it(recipe_for):
    record = {"tokens": ["the", "T.h", "playing"] * 5, "tags": ["O", "B-X", "O"] * 5}
    _, data, initial = opened(recipe_for("tag", [record], val_fraction=0, model={"max_len": 10}))
    labels = data.examples.batch(data.train, 10)["labels"]
    assert len(labels) > 2
    assert [initial.config.labels[tag] for tag in labels[labels >= 0]] == ["O", "B-X", "I-X", "I-X", "O"] * 5
    assert later_tags(("O", "B-X", "I-X", "E-X", "S-X", "NOUN")).tolist() == [0, 2, 2, -1, -1, 5]


def test_a_window_points_at_the_answer_or_at_its_first_token(recipe_for):
    too_long = {"question": "is", "context": "the " * 20, "answers": ["the " * 15]}
    recipe = recipe_for("span", [*questions(9, most=9), too_long], val_fraction=0, model={"max_len": 13})
    with pytest.warns(UserWarning, match="1 question does not train.*line 10"):
        _, data, initial = opened(recipe)
    batch, answer = data.examples.batch(data.train, 13), initial.tokenizer.encode("green grass")
    for tokens, (start, end) in zip(batch["tokens"].tolist(), batch["labels"], strict=True):
        assert tokens[start : end + 1] == (answer if set(answer) <= set(tokens) else tokens[:1])
    assert 9 <= np.count_nonzero(batch["labels"][:, 0]) < len(data.train)
    assert set(data.owners[data.train]) == set(range(9))


def test_only_pairs_with_a_high_score_train(recipe_for):
    records = [each | {"score": number % 6} for number, each in enumerate(pairs(60))]
    with pytest.warns(UserWarning, match=r"40 pairs score under 3\.5"):
        objective, data, _ = opened(recipe_for("contrastive", records))
    assert set(data.train % 6) == {4, 5} and objective.best_by == "spearman"


def test_a_known_match_is_no_negative():
    ids = np.array([[0, 1], [0, 2], [3, 1], [4, 0], [-1, -1]])
    assert rivals(ids)[:4].astype(int).tolist() == [[0] * 5, [0] * 5, [0, 1, 0, 1, 0], [1, 1, 1, 0, 0]]


def test_vectors_are_scored_by_the_rank_of_the_match():
    vectors = normal(12, 3, 4).astype(np.float64)
    units = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    cosines = units[:, 0] @ np.concatenate([units[:, 1], units[:, 2]]).T
    ranks = 1 + np.array([list(np.argsort(-row)).index(own) for own, row in enumerate(cosines)])
    loss = np.mean(np.logaddexp.reduce(20 * cosines, axis=1) - 20 * cosines.diagonal())
    task = Contrastive(Recipe(batch_size=12))
    task.details = {}
    examples = [Example(None, (str(number),), None, True, number) for number in range(12)]
    encoded = [Encoded(each, [{"text_ids": 3 * each.number + np.arange(3)}]) for each in examples]
    expected = {"loss": loss, "accuracy": np.mean(ranks == 1), "mrr": np.mean(1 / ranks), "records": 12}
    assert task.score(zip(encoded, vectors[:, None], strict=True)) == pytest.approx(expected, rel=1e-5)


def predictions(initial, texts=("the grass", "is green")):
    model = tj.Model(initial.read("float32", None), initial.config, initial.tokenizer, details=initial.details)
    return model, [label.score for label in model.classify(list(texts))]


def test_prices_are_standardised_and_stay_prices_in_an_export_and_a_second_run(recipe_for, tmp_path):
    _, _, initial = opened(recipe_for("classify", relabelled(lambda n: 50_000.5 + n % 2 * 350_000), val_fraction=0))
    assert (initial.config.target_mean, initial.config.target_std) == pytest.approx((225_000, 175_000), abs=1)
    model, prices = predictions(initial)
    assert all(50_000 < price < 400_000 for price in prices)
    model.save(tmp_path / "hf", format="hf")
    _, _, again = opened(recipe_for("classify", relabelled(lambda n: n / 7), init=tmp_path / "hf"))
    assert again.config.target_std < 2
    close(predictions(again)[1], prices)


@pytest.mark.slow
def test_a_regression_on_prices_predicts_prices(recipe_for, tmp_path, cli):
    names = sorted({record["label"] for record in labelled(96)})
    records = [each | {"label": 50_000.5 + 175_000 * names.index(each["label"])} for each in labelled(96)]
    settings = dict(steps=80, batch_size=16, optimizer={"learning_rate": 1e-2}, out=tmp_path / "run")
    run = fit(recipe_for("classify", records[::2], records[1::2], **settings))
    found = [label.score for label in run.model.classify([each["text"] for each in records[1::2]])]
    errors = np.subtract(found, [each["label"] for each in records[1::2]])
    scores = json.loads(cli("eval", run.out, "--data", tmp_path / "b.jsonl", "--json").out)
    close([scores["mae"], scores["rmse"]], [abs(errors).mean(), np.sqrt((errors**2).mean())], 1e-3)
    assert scores["mae"] < 30_000


def test_balanced_weights_give_each_class_the_same_share_of_the_loss(recipe_for):
    records = relabelled(lambda n: "abc"[(n >= 90) + (n >= 98)], 100)
    objective, data, initial = opened(recipe_for("classify", records, val_fraction=0, class_weights="balanced"))
    batch = {"labels": labels_of(data)}
    by_row = objective.losses(np.zeros((100, 3), np.float32), batch, initial.config)
    close(np.bincount(labels_of(data), by_row), np.full(3, 100 / 3 * np.log(3)))


def test_the_best_metric_may_be_chosen_among_those_that_the_labels_have(recipe_for):
    assert opened(recipe_for("classify", labelled(30), best_metric="accuracy"))[0].best_by == "accuracy"
    with pytest.raises(tj.UserError, match="no pearson.*f1, accuracy, loss"):
        opened(recipe_for("classify", labelled(30), best_metric="pearson"))


@pytest.mark.slow
def test_eval_shows_each_class_and_the_confusion_matrix(recipe_for, tmp_path, cli):
    records = relabelled(lambda n: "abc"[(n >= 90) + (n >= 98)], 100)
    model, _ = predictions(opened(recipe_for("classify", records))[2])
    model.params["head"]["out"]["bias"] = np.float32([9, 0, 0])
    model.save(tmp_path / "lazy")
    scores = json.loads(cli("eval", tmp_path / "lazy", "--data", tmp_path / "a.jsonl", "--json").out)
    assert scores["confusion"] == [[90, 0, 0], [8, 0, 0], [2, 0, 0]]
    assert scores["classes"]["a"] == pytest.approx({"precision": 0.9, "recall": 1, "f1": 18 / 19, "count": 90})
    assert scores["classes"]["c"] == {"precision": 0, "recall": 0, "f1": 0, "count": 2}
    assert "Confusion matrix" in cli("eval", tmp_path / "lazy", "--data", tmp_path / "a.jsonl").out


def stop(row):
    if row["step"] == 3:
        raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize(("objective", "lora_rank"), [("classify", 0), ("tag", 2), ("span", 0), ("contrastive", 2)])
def test_a_run_learns_resumes_and_is_scored_as_eval_scores(recipe_for, objective, lora_rank, tmp_path, cli):
    records = RECORDS[objective](96)
    settings = dict(steps=60, batch_size=16, lora_rank=lora_rank, log_every=3, eval_every=30)
    recipe = recipe_for(objective, records[::2], records[1::2], optimizer={"learning_rate": 1e-2}, **settings)
    recipe = recipe.replace(model={"dropout": 0.02})
    unbroken, out = fit(recipe), tmp_path / "run"
    assert unbroken.metrics[-1]["loss"] < 0.5 * unbroken.metrics[0]["loss"]
    fit(recipe.replace(out=out), on_metrics=stop)
    resumed = fit(Recipe.load(out, out=out))
    assert same_bits(resumed.model.params, unbroken.model.params)
    assert losses(resumed.metrics) == losses(unbroken.metrics)
    assert json.loads((out / "run.json").read_text())["best_by"] == BEST_BY[objective]
    if objective == "contrastive":
        sides = [tj.load(out).embed([each[side] for each in records[1::2]]) for side in ("anchor", "positive")]
        nearest = (sides[0] @ sides[1].T).argmax(1)
        assert resumed.val_metrics["accuracy"] == pytest.approx(np.mean(nearest == np.arange(48)), abs=0.05)
    scores = json.loads(cli("eval", out, "--data", tmp_path / "b.jsonl", "--json").out)
    assert scores[BEST_BY[objective]] > 0.9 or objective == "contrastive"
    for name, value in (resumed.val_metrics | {"loss": resumed.val_loss}).items():
        close(value, scores[name], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("objective", RECORDS)
def test_meshes_and_micro_batches_give_the_one_device_gradient(recipe_for, objective):
    """Eleven records leave fillers in the batch. So small a model has one device by default."""
    recipe = recipe_for(objective, RECORDS[objective](11), val_fraction=0, batch_size=16, model={"dropout": 0.0})
    results = []
    for changes in ({}, {"mesh": dict(data=2, fsdp=2, tensor=2), "micro_batches": 2}):
        trainer = Trainer(recipe.replace(**changes))
        state, frozen = trainer.new_state()
        gradient = jax.jit(trainer.functions.gradient)
        results.append(gradient(state["weights"], frozen, trainer.batch(0), jax.random.key(0)))
    close(*results, 1e-4)

"""On-policy distillation, against the formula in NumPy."""

import jax
import numpy as np
import pytest
import reference
from folders import make_folder
from helpers import byte_model, close, random_params, same_bits

import transformer as tj
from train import Recipe, fit
from train.data.rollouts import Rollouts
from train.trainer import Trainer
from transformer.functional import head_loss


@pytest.fixture
def tuning(tmp_path):
    byte_model(num_layers=1).save(tmp_path / "student")
    teacher = byte_model(d_model=24, positions="rotary", vocab_size=264)  # a table with padding
    teacher.params = random_params(teacher.config, seed=1)
    teacher.save(tmp_path / "teacher")
    data = [{"prompt": f"{n} and {n * n}"} for n in range(30)]
    models = dict(init=tmp_path / "student", teacher=tmp_path / "teacher")
    return Recipe(data=data, max_new_tokens=4, batch_size=8, steps=12, optimizer={"learning_rate": 0.03}, **models)


def test_the_loss_is_the_reverse_kl_and_no_array_holds_all_logits(tuning, monkeypatch):
    monkeypatch.setattr(head_loss, "CPU_LOGITS", 257)
    task, (student, teacher) = Trainer(tuning).task, map(tj.load, (tuning.init, tuning.teacher))
    prompts, replies = [[5, 6, 7], [3]], [[1, 2, 3, 4], [9, 256]]
    batch = Rollouts(prompts, replies, (3, 4)).batch(np.arange(3))

    def distribution(model):
        rows = zip(prompts, replies, strict=True)
        logits = [reference.logits(model.params, np.array(a + b), model.config)[len(a) - 1 : -1] for a, b in rows]
        return reference.softmax(np.concatenate(logits)[:, :257])

    p, q = distribution(student), distribution(teacher)
    step = jax.jit(jax.value_and_grad(lambda own, other: task.loss(own | other, batch, student.config, None)[0]))
    lowered = step.lower(student.params, {"teacher": teacher.params})
    close(lowered.compile()(student.params, {"teacher": teacher.params})[0], (p * np.log(p / q)).sum(1).mean(), 1e-4)
    assert (
        "3x1x257x" in lowered.as_text() and "x4x257x" not in lowered.as_text() and "4x3x1x257x" not in lowered.as_text()
    )


def test_another_vocabulary_or_a_short_context_is_refused(tuning, tmp_path):
    with pytest.raises(tj.UserError, match="has another vocabulary"):
        Trainer(tuning.replace(teacher=make_folder(tmp_path / "other", "llama", "llama")))
    byte_model(max_len=8).save(tmp_path / "short")
    with pytest.raises(tj.UserError, match="teacher's context holds 8"):
        Trainer(tuning.replace(teacher=tmp_path / "short"))
    with pytest.raises(tj.UserError, match="Name one with --teacher"):
        Trainer(tuning.replace(teacher=None, objective="distill"))


def test_an_int8_teacher_comes_in_the_runs_dtype(tuning, tmp_path):
    tj.load(tuning.teacher, quantize="int8").save(tmp_path / "rounded")
    trainer = Trainer(tuning.replace(teacher=tmp_path / "rounded", dtype="bfloat16"))
    assert {str(x.dtype) for x in jax.tree.leaves(trainer.with_given_weights(None))} == {"bfloat16"}


def stop_at_five(state):
    if state.step == 5:
        state.stop()


@pytest.mark.slow
def test_it_learns_and_resumes_with_a_moved_teacher_but_not_with_another(tuning, tmp_path):
    unbroken = fit(tuning)
    assert unbroken.val_loss < 0.7 * unbroken.metrics[0]["loss"]
    stored = tuning.replace(out=tmp_path / "run")
    fit(stored, callbacks=[stop_at_five])
    with pytest.raises(tj.UserError, match="teacher: was"):
        fit(stored.replace(teacher=tuning.init))
    moved = (tmp_path / "teacher").rename(tmp_path / "moved")
    assert same_bits(fit(stored.replace(teacher=moved)).model.params, unbroken.model.params)
    assert not (tmp_path / "run/frozen").exists()


@pytest.mark.slow
def test_lora_trains_alike_on_a_mesh_and_a_model_has_nothing_to_learn_from_itself(tuning):
    tuning = tuning.replace(steps=3, lora_rank=2, generations=2)
    usual, spread = fit(tuning), fit(tuning.replace(mesh=dict(data=2, fsdp=2, tensor=2), micro_batches=2))
    close(*([[row["loss"] for row in run.metrics], run.val_loss] for run in (usual, spread)), 1e-3)
    assert abs(fit(tuning.replace(teacher=tuning.init, steps=1)).metrics[0]["loss"]) < 1e-5

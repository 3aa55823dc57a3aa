"""What a command compiles before and around its work, and that compiling with less effort changes no result."""

import jax
import pytest
from helpers import FLAGS, recipe, same_bits

import transformer as tj
from train import Recipe, fit
from train.trainer import Trainer
from transformer import runtime


def compiled(report):
    return {function.name: function.compiles for function in report.functions if function.compiles}


@pytest.fixture
def unprobed():
    if jax.__version_info__ > runtime.NEWEST_CHECKED:
        runtime.batch_options("cpu", "YNNPACK"), runtime.batch_options("cpu", "Eigen")
    else:
        runtime.batch_options.cache_clear()


@pytest.mark.slow
def test_a_run_compiles_three_programs_once_each(corpus, tmp_path, unprobed):
    with tj.compile_report() as report:
        fit(recipe(corpus, out=tmp_path / "run", steps=4, eval_every=2, checkpoint_every=2))
    assert compiled(report) == {"_init": 1, "train_step": 1, "validation_outputs": 1}


def test_prepare_and_plan_compile_nothing(cli, corpus, tmp_path, unprobed):
    with tj.no_recompile():
        cli("prepare", "--data", corpus, "--out", tmp_path / "tokens")
        cli("plan", "--data", corpus, *FLAGS)


def test_a_later_jax_that_lacks_an_option_gets_none(monkeypatch):
    monkeypatch.setattr(runtime, "NEWEST_CHECKED", (0, 1))
    monkeypatch.setitem(runtime.CPU_LIBRARIES, "gone", {"xla_cpu_no_such_option": True})
    assert runtime.batch_options.__wrapped__("cpu", "gone") == {}
    assert runtime.batch_options.__wrapped__("cpu", "YNNPACK") == runtime.KEEP_BARRIERS


def test_value_embeddings_take_their_vocabulary_from_the_data(corpus):
    settings = recipe(corpus).replace(model={"attention_part": tj.ValueEmbeddings()})
    trainer = Trainer(settings)
    assert trainer.functions.spec["blocks"]["attn"]["table"].shape[1] == trainer.initial.tokenizer.vocab_size


@pytest.mark.parity  # the other tests turn optimisation off
def test_less_work_for_llvm_draws_the_same_weights(corpus):
    trainer = Trainer(Recipe.load("shakespeare-baseline", data=corpus, steps=3))
    usual = tj.init_params(jax.random.key(trainer.recipe.seed), trainer.config)
    assert same_bits(trainer.new_state()[0]["weights"], usual)

"""`help()` of a public name stands alone: a short signature, the arguments, and an example that runs."""

import dataclasses
import doctest
import inspect
import pydoc
import re

import pytest

import train
import transformer as tj

PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in (tj, tj.linen, tj.nnx, tj.ops, train)
    for name in module.__all__
    if callable(value := getattr(module, name))
}
METHODS = {
    f"{owner.__name__}.{name}": value
    for owner in (tj.Model, tj.Tokenizer)
    for name, value in vars(owner).items()
    if inspect.isfunction(value) and not name.startswith("_")
}
DOCS = {name: inspect.getdoc(value) or "" for name, value in (PUBLIC | METHODS | {"transformer.ops": tj.ops}).items()}
NEED_A_CALL = {"add_balance_loss", "heads", "route", "router_logits", "run_experts"}  # tj.ops shows a whole part


def test_every_public_function_has_an_example():
    functions = [name for name, value in PUBLIC.items() if not inspect.isclass(value)]
    assert [name for name in functions if "Example" not in DOCS[name] and name.split(".")[-1] not in NEED_A_CALL] == []


def test_every_public_class_has_a_docstring_of_its_own():
    classes = [value for value in PUBLIC.values() if inspect.isclass(value)]
    assert [each for each in classes if not each.__doc__ or each.__doc__.startswith(f"{each.__name__}(")] == []


def test_a_list_of_arguments_names_them_all():
    for name, value in (PUBLIC | METHODS).items():
        if "Args:" in DOCS[name]:
            arguments = inspect.signature(value).parameters.keys() - {"self"}
            assert [each for each in arguments if not re.search(rf"\b{each}\b", DOCS[name])] == [], name


def test_forward_and_config_are_readable_by_themselves():
    assert len(str(inspect.signature(tj.forward))) < 400
    assert [name for name, value in PUBLIC.items() if inspect.isroutine(value) and too_long(value)] == []
    for owner in (tj.Config, train.Recipe):
        text = pydoc.render_doc(owner, renderer=pydoc.plaintext)
        assert "docs/" not in text and all(field.name in owner.__doc__ for field in dataclasses.fields(owner))
    assert "d_model=128: the hidden size" in tj.Config.__doc__


def too_long(function):
    return len(str(inspect.signature(function))) > 900


def mark(text):
    return pytest.mark.parity if re.search(r'torch|load\("\S+/', text.partition(">>>")[2]) else pytest.mark.slow


@pytest.mark.parametrize("name", [pytest.param(name, marks=mark(text)) for name, text in DOCS.items() if ">>>" in text])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = doctest.DocTestParser().get_doctest(DOCS[name], {"__name__": __name__}, name, None, 0)
    assert doctest.DocTestRunner().run(examples).failed == 0

"""What every decoder family is held to, on a tiny random model that transformers builds."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
from helpers import close, random_tokens, same_bits, unoptimised

import transformer as tj

EAGER = dict(attn_implementation="eager", experts_implementation="eager")
TOLERANCE = 1e-4


def random_module(model_type, **settings):
    """No weight keeps its first value, which is often 0 or 1 and would hide a mistake."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    module = transformers.AutoModelForCausalLM.from_config(config, **EAGER).eval()
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.2 * torch.randn_like(weight)
    return module


def their_logits(module, row):
    import torch

    return module(torch.tensor(np.asarray(row))[None].long(), use_cache=False).logits[0]


def assert_same_logits(model, module, length=13):
    """A full row, rows padded on each side, and two packed documents. transformers reads each text alone."""
    tokens, cut = 2 + random_tokens((4, length), model.config.vocab_size - 2), length // 2 - 1
    place = np.arange(length)
    real = np.stack([place >= 0, place < cut, place >= cut, place >= 0])
    segments = np.stack([0 * place] * 3 + [place >= cut]) + 1
    logits = np.asarray(tj.forward(model.params, tokens, model.config, mask=real, segment_ids=segments).logits)
    for row, segment in ((0, 1), (1, 1), (2, 1), (3, 1), (3, 2)):
        own = real[row] & (segments[row] == segment)
        close(logits[row, own], their_logits(module, tokens[row, own]).detach().numpy(), TOLERANCE)


def assert_same_replies(model, module, lengths=(9, 3), count=6):
    """Cached greedy decoding of a batch of mixed lengths, against transformers on each whole text."""
    tokens = 2 + random_tokens((len(lengths), max(lengths)), model.config.vocab_size - 2)
    real = np.arange(max(lengths))[::-1] < np.array(lengths)[:, None]
    key = jax.random.key(0)
    out = tj.generate(model.params, tokens, model.config, key, max_new_tokens=count, mask=real, temperature=0)
    for prompt, own, reply, logprobs in zip(tokens, real, np.asarray(out.tokens), out.logprobs, strict=True):
        expected = their_logits(module, [*prompt[own], *reply[:-1]])[-count:].log_softmax(-1).detach().numpy()
        assert reply.tolist() == expected.argmax(-1).tolist()
        close(logprobs, expected.max(-1), TOLERANCE)


def assert_same_gradients(model, module, folder, length=11):
    """Their gradient reaches our layout as the difference between two imported models."""
    import torch

    row = 2 + random_tokens((length + 1,), model.config.vocab_size - 2)
    moved = copy.deepcopy(module)
    torch.nn.functional.cross_entropy(their_logits(moved, row[:-1]), torch.tensor(row[1:]).long()).backward()
    with torch.no_grad():
        for weight in moved.parameters():
            weight += 0 if weight.grad is None else weight.grad
    moved.save_pretrained(folder)

    def loss(params):
        logits = tj.forward(params, row[None, :-1], model.config).logits[0]
        return -jax.nn.log_softmax(logits)[jnp.arange(length), row[1:]].mean()

    expected = jax.tree.map(np.subtract, tj.load(folder).params, model.params)
    close(jax.jit(jax.grad(loss))(model.params), expected, TOLERANCE)


def assert_exports(model, module, folder):
    import torch
    import transformers

    model.save(folder, format="hf")
    back, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **EAGER
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    row = 2 + random_tokens((13,), model.config.vocab_size - 2)
    close(their_logits(back, row).detach().numpy(), their_logits(module, row).detach().numpy(), 1e-5)
    again = tj.load(folder)
    assert same_bits(again.params, model.params)
    assert again.config == model.config.replace(head_dim=model.config.head_dim or again.config.head_dim)


@unoptimised()
def assert_matches(module, tmp_path, whole=True):
    """Logits and the export, and with `whole` decoding and gradients too. Returns the imported model."""
    module.save_pretrained(tmp_path / "source")
    model = tj.load(tmp_path / "source")
    assert_same_logits(model, module)
    assert_exports(model, module, tmp_path / "out")
    if whole:
        assert_same_replies(model, module)
        assert_same_gradients(model, module, tmp_path / "moved")
    return model

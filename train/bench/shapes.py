"""The work that is timed."""

from train.recipe.schema import Recipe
from transformer.config import Config

_SMALL = dict(vocab_size=65, max_len=64, bias=False)
_MEDIUM = dict(vocab_size=65, max_len=256, d_model=384, num_layers=6, num_heads=6, bias=False)
_DROPOUT = dict(bias=True, dropout=0.1)
_GPT2: dict[str, object] = dict(vocab_size=50257, max_len=1024, d_model=768, num_layers=12, num_heads=12, scan=False)
_GPT2 |= dict(activation="gelu_tanh", dtype="bfloat16")
_GPT2_TINY = _GPT2 | dict(vocab_size=321, max_len=128, d_model=32, num_layers=1, num_heads=2)  # for `make rehearsal`
SHAPES: dict[str, tuple[int, dict[str, object]]] = {  # the batch size, and the model
    "small": (12, {**_SMALL}),
    "medium": (8, {**_MEDIUM}),
    "small-dropout": (12, {**_SMALL, **_DROPOUT}),
    "medium-dropout": (8, {**_MEDIUM, **_DROPOUT}),
    "small-packed": (12, {**_SMALL}),
    "gpt2": (16, {**_GPT2}),
    "gpt2-packed": (16, {**_GPT2}),
    "gpt2-tiny": (2, {**_GPT2_TINY}),
    "gpt2-tiny-packed": (2, {**_GPT2_TINY}),
}
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TUNED_BATCHES = 8
_EXPERTS = Config(d_model=512, num_heads=8, d_ff=1024, num_experts=16, experts_per_token=2, gated=True, bias=False)
EXPERT_SHAPES = {  # the batch's shape, and the layer
    "experts": ((8, 512), _EXPERTS),
    "experts-large": ((16, 1024), _EXPERTS.replace(d_model=1024, d_ff=2048, dtype="bfloat16")),
    "experts-tiny": ((2, 64), _EXPERTS.replace(d_model=32, d_ff=64, dtype="bfloat16")),
}
OTHER_SHAPES = ("classify", "grpo", *EXPERT_SHAPES)  # these have races of their own
TRAINING, FORWARD, DECODING = "training step", "forward pass", "decoding"  # what `bench compile` compiles
COMPILED_TOKENS = 16  # that its decoding writes
DOCUMENT_SHARE = 0.6  # a packed document's mean length, as a share of a row: about 600 tokens, as in web text
CHECKED_STEPS = 3
DECODERS = ("openai-community/gpt2", "google-t5/t5-small")
PROMPT_TOKENS, NEW_TOKENS, BEAMS = 8, 64, 4
BATCHES = (1, 8)
# Continuous batching's race: prompts of 8 to 32 tokens, whose replies run evenly from 8 to 256, in no order.
MIXED_PROMPTS = [8 + 11 * number % 25 for number in range(64)]
MIXED_REPLIES = [8 + round(248 * (37 * number % 64) / 63) for number in range(64)]
MIXED_ROUNDS = 3  # at most, since a peer's turn takes minutes
MIXED_PEER_ROWS = 16
SOURCE_TOKENS, SOURCE_START = 32, "translate English to German: "
TEXTS, TEXT_WORDS = 32, 126
_WORDS = "the river bank was high after rain and we sat on a stone to watch boats go down past our old town".split()  # noqa: SIM905


def shape_recipe(shape: str) -> Recipe:
    """AdamW with clipping at a constant rate, which each peer copies."""
    batch_size, model = SHAPES[shape]
    return Recipe().replace(
        batch_size=batch_size, model={"dtype": "float32"} | model, optimizer={"warmup_steps": 0, "final_fraction": 1.0}
    )


def is_packed(shape: str) -> bool:
    return shape.endswith("-packed")


def texts(count: int, words: int) -> list[str]:
    """Different texts of common words, each of which is one token."""
    return [
        " ".join(_WORDS[(row + i * (1 + row // len(_WORDS))) % len(_WORDS)] for i in range(words))
        for row in range(count)
    ]

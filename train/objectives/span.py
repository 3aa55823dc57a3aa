"""Where in a context a question's answer starts and ends. A window without it points at its own first token."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from train.data.tasks.judging import judge_answers
from train.data.tasks.questions import Question, read_questions
from train.objectives.task import HeadTask
from train.objectives.task_rows import LabelledRows, Windowed, encode_sides, notice_cut
from train.start.examples import ExampleData, Split, split_records
from train.start.model import InitialModel
from transformer.config import Config
from transformer.errors import UserError
from transformer.storage.run_folder import RunFolder
from transformer.text.tasks import TaskEncoder, Window

PADDING_LOGIT = -1e9


class Span(HeadTask):
    best_by = "f1"

    def open(self, initial: InitialModel, folder: RunFolder | None) -> tuple[ExampleData, InitialModel]:
        records, given = self.read(initial, functools.partial(read_questions, label_field=self.recipe.label_field))
        initial = self.with_head(initial, "span")
        whole = [f"{record.question} \0 {record.context}" for record in records]
        split = split_records(self.recipe, [record.context for record in records], given, folder=folder, whole=whole)

        def encode(encoder: TaskEncoder, numbers: list[int]) -> list[list[Window]]:
            chosen = [records[number] for number in numbers]
            windows, cut = encoder.questions([each.question for each in chosen], [each.context for each in chosen])
            notice_cut([chosen[place].where for place in cut], len(chosen), encoder.limit, "question")
            return windows

        self.questions = records
        self.read_in = read_in = Windowed(encode_sides(initial, split, encode))
        answers = [records[owner].answers[0] for owner in read_in.owners]
        ends = [window.locate(each.start, each.end) for window, each in zip(read_in.windows, answers, strict=True)]
        split = _without_lost(split, read_in.owners[[pair is not None for pair in ends]], records, initial.length)

        examples = LabelledRows(read_in.inputs(initial.config), np.array([pair or (0, 0) for pair in ends], np.int32))
        identity = self.identity([(each.question, each.context, each.answers) for each in records], given)
        return ExampleData(self.name, examples, split, self.recipe.batch_size, identity, read_in.owners), initial

    def losses(self, logits: Float[Array, "B T 2"], batch: Any, config: Config) -> Float[Array, " B"]:
        """Padding takes no share of the probability, so a row's loss does not depend on its batch."""
        if "mask" in batch:
            logits = jnp.where(batch["mask"][..., None], logits, PADDING_LOGIT)
        return optax.softmax_cross_entropy_with_integer_labels(logits.swapaxes(1, 2), batch["labels"]).mean(-1)

    def judge(self, predictions: dict[int, Any]) -> dict[str, float]:
        by_record = self.read_in.logits_by_record(predictions)
        questions = [self.questions[record] for record in by_record]
        windows = [self.read_in.by_record[record] for record in by_record]
        return judge_answers(questions, windows, list(by_record.values()))


def _without_lost(split: Split, located: np.ndarray, records: Sequence[Question], length: int) -> Split:
    """A question whose answer fits in no window would teach that its context has none."""
    is_kept = np.isin(split.train, located)
    if is_kept.all():
        return split
    where = records[split.train[is_kept.argmin()]].where
    if not is_kept.any():
        raise UserError(f"No answer fits in a window of {length} tokens: see {where}. Raise --model.max-len.")
    warnings.warn(
        f"{np.sum(~is_kept):,} of {len(is_kept):,} questions do not train, since no window of {length} tokens holds "
        f"their whole answer. The first is {where}.",
        stacklevel=2,
    )
    return Split(split.train[is_kept], split.val)

"""The bar counts steps that have finished, though more have been handed to the devices."""

import types

from helpers import recipe

from train.run.report import Report
from train.trainer import Trainer


def test_queued_steps_are_not_shown_as_done(corpus):
    trainer, shown = Trainer(recipe(corpus)), []
    report = Report(trainer, None, None)
    report._update_bar = lambda done, note: shown.append(done)
    trainer.queued.extend(types.SimpleNamespace(is_ready=ready.__bool__) for ready in (True, True, False, False, False))
    report.advance(5, None)
    assert shown == [2]

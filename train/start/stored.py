"""What a run's record has settled. A stored run keeps it, whatever the defaults have become since."""

from dataclasses import dataclass

from transformer.storage.run_folder import RunFolder

# The version of how data becomes batches. 2 changed how text is read. 3 keeps equal records on one side, and does not
# take a few whole numbers that lie far apart for classes.
DATA_RULES = 3


@dataclass(frozen=True)
class Settled:
    """None stands for what a new run has yet to choose."""

    steps: int | None = None
    length: int | None = None  # of a window, or of a row's longer side
    micro_batches: int | None = None
    data_rules: int = DATA_RULES

    @property
    def is_new(self) -> bool:
        """Data that a new run refuses gets only a notice in a stored one, which must resume."""
        return self.steps is None

    @property
    def keeps_records_apart(self) -> bool:
        return self.data_rules >= 3


def settled_in(folder: RunFolder | None) -> Settled:
    if folder is None or not folder.exists:
        return Settled()
    record = folder.read()
    length = max(record["identity"]["window"], int(record["identity"].get("source window", 0)))
    return Settled(record["steps"], length, record["execution"].get("micro_batches"), record.get("data_rules", 1))

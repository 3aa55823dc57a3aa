"""A branch: a new run that begins with the whole state of another, its parent, at one of that run's checkpoints."""

from train.migrate import open_run
from train.recipe.schema import Recipe
from train.stored_run import StoredRun
from transformer.errors import UserError
from transformer.storage.files import absolute, any_path
from transformer.storage.run_folder import RunFolder


def open_run_or_parent(folder: RunFolder | None, recipe: Recipe) -> StoredRun:
    """The run to go on from: the one in `folder`, or its parent until a branch has a checkpoint of its own."""
    own = open_run(folder, recipe)
    origin = own.record.get("branch")
    if recipe.branch is not None:
        asked = {"run": absolute(recipe.branch), "step": recipe.branch_step}
        if folder is not None and absolute(str(folder.path)) == asked["run"]:
            raise UserError("A branch is a new run, and its parent stays as it is. Name a new folder with --out.")
        is_same = origin is not None and origin["run"] == asked["run"] and asked["step"] in (None, origin["step"])
        if folder is not None and not own.is_new and not is_same:
            raise UserError(f"{folder.path} holds a different run, which is not this branch. Choose another --out.")
        origin = origin or asked
    if origin is None or (own.folder is not None and own.folder.steps()):
        return own

    parent = RunFolder(any_path(origin["run"]))
    if not parent.exists:
        raise UserError(f"{origin['run']} is not a run directory. To begin with a model's weights alone, use --init.")
    step = int(parent.find("latest" if origin["step"] is None else origin["step"]).name)
    record = {**open_run(parent, recipe).record, "branch": {"run": origin["run"], "step": step}}
    return StoredRun(parent, record, is_parent=True)

from .loop import fit as fit
from .recipe.schema import Recipe as Recipe
from .run.callbacks import TrainState as TrainState
from .run.result import Run as Run
from .run.result import load_extra_weights as load_extra_weights

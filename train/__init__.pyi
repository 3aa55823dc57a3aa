from .loop import Run as Run
from .loop import fit as fit
from .recipe.schema import Recipe as Recipe

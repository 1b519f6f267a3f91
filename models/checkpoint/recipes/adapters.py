"""How a layer's two LoRA leaves are made from the A and B that other projects keep for each of its parts."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax

from transom.models.checkpoint.recipes.recipe import Piece, Recipe
from transom.models.checkpoint.recipes.steps import Merge, Pad, Reshape
from transom.models.layers.decoder import Decoder
from transom.models.layers.lora.adapters import adapters
from transom.models.layers.lora.layer import LoRASpec
from transom.models.params import parameters
from transom.models.tensor_names import MERGE_AXIS, part_sizes

_RANK_AXIS = {"a": -1, "b": 0}


@dataclasses.dataclass(frozen=True)
class Matrix:
    """The A or the B of one part of an adapted layer."""

    layer: str  # The path of the linear layer.
    part: int
    field: str  # "a" or "b".
    rank: int
    size: int  # The number of the part's inputs for A, and of its outputs for B.


def adapter_recipes(model: Decoder, locate: Callable[[Matrix], Piece]) -> dict[str, Recipe]:
    """Returns a recipe for each leaf of the adapters of a model that holds shapes.

    `locate` returns a piece with a matrix's elements in the order `[inputs, rank]` for A, and `[rank, outputs]` for B.
    """
    return {
        f"{path}.lora.{field}": _recipe(path, field, leaf, lora.specs, locate)
        for path, lora in adapters(model).items()
        for field, leaf in parameters(lora).items()
    }


def _recipe(
    path: str,
    field: str,
    leaf: jax.ShapeDtypeStruct,
    specs: Sequence[LoRASpec | None],
    locate: Callable[[Matrix], Piece],
) -> Recipe:
    """Returns the recipe that merges the parts' matrices. Zeros fill in for smaller ranks and parts without any."""
    rank_axis = _RANK_AXIS[field]
    sizes = part_sizes(leaf.shape[MERGE_AXIS], len(specs))
    present = {index: spec for index, spec in enumerate(specs) if spec}
    pieces = []
    covered = 0  # The number of parts that the pieces so far account for.
    for index, spec in present.items():
        shape = list(leaf.shape)
        shape[MERGE_AXIS] = sizes[index]
        shape[rank_axis] = spec.rank
        after = sum(sizes[index + 1 :]) if index == max(present) else 0
        widths = [(0, 0)] * leaf.ndim
        widths[MERGE_AXIS] = sum(sizes[covered:index]), after
        widths[rank_axis] = 0, leaf.shape[rank_axis] - spec.rank
        piece = locate(Matrix(path, index, field, spec.rank, math.prod(shape) // spec.rank))
        pieces.append(piece.then(Reshape(tuple(shape)), Pad(tuple(widths))))
        covered = index + 1
    return Recipe(leaf, tuple(pieces), Merge(MERGE_AXIS) if len(pieces) > 1 else None)

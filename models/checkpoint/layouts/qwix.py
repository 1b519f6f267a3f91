"""The LoRA adapters that Qwix gives a Tunix model: `W_lora_a` and `W_lora_b`, beside each adapted weight `W`."""

import re
from collections.abc import Iterable, Mapping

from transom.models.checkpoint.layouts import tunix
from transom.models.checkpoint.layouts.renaming import find_root
from transom.models.checkpoint.recipes.adapters import Matrix, adapter_recipes
from transom.models.checkpoint.recipes.parts import Part, parts_of
from transom.models.checkpoint.recipes.recipe import Piece, Recipe, Shapes
from transom.models.layers.decoder import Decoder
from transom.models.layers.lora.adapters import adaptable
from transom.models.params import modules_by_path, parameters

SUFFIX = re.compile(r"_lora_[ab]$")
_IN_LAYER = re.compile(r"(?:^|(?<=\.))layers\.\d+\..*_lora_[ab]$")


def adapters_root(where: object, names: Iterable[str]) -> str | None:
    """Returns the prefix of a Tunix model's adapters among these names, or None if there are none."""
    names = list(names)
    return find_root(where, names, {found[0] for name in names if (found := _IN_LAYER.search(name))})


def tunix_weight_names(family: str, model: Decoder, shapes: Shapes) -> dict[str, str]:
    """Returns Tunix's name for the weight of each projection that may be adapted, by its name in `adaptable`."""
    leaves = parameters(model)
    modules = modules_by_path(model)
    return {
        name: tunix.locate(family, shapes, part).tensor
        for path, names in adaptable(model).items()
        for name, part in zip(names, parts_of(f"{path}.weight", leaves[f"{path}.weight"].shape, modules), strict=True)
    }


def qwix_recipes(family: str, model: Decoder, parts: Mapping[str, list[Part]], shapes: Shapes) -> dict[str, Recipe]:
    """Returns a recipe for each leaf of the adapters of a model that holds shapes. `parts` has those of its weights.

    A has the weight's input axes and then the rank. B has the rank and then the weight's other axes. So projections
    that Gemma stacks in one weight share their A, and are stacked in their B.
    """
    weights = {SUFFIX.sub("", name): shape for name, shape in shapes.items()}  # Only their names matter.

    def locate(matrix: Matrix) -> Piece:
        part = parts[f"{matrix.layer}.weight"][matrix.part]
        weight = tunix.locate(family, weights, part)
        name = f"{weight.tensor}_lora_{matrix.field}"
        inputs = 2 if part.name == "self_attn.o_proj.weight" else 1
        if matrix.field == "a":
            return Piece(name, (*part.shape[:inputs], matrix.rank))
        piece = Piece(name, (matrix.rank, *part.shape[inputs:]))
        return piece.in_stack(weight.shape[0], weight.selections[0].index, axis=1) if weight.selections else piece

    return adapter_recipes(model, locate)

"""PEFT's layout, in which each adapted module has a `lora_A` of `[rank, in]` and a `lora_B` of `[out, rank]`."""

from transom.models.checkpoint.layouts.huggingface import by_kv_head
from transom.models.checkpoint.recipes.adapters import Matrix, adapter_recipes
from transom.models.checkpoint.recipes.recipe import Piece, Recipe
from transom.models.checkpoint.recipes.steps import Reshape
from transom.models.layers.decoder import Decoder
from transom.models.layers.lora.adapters import adaptable, linear_layers

ADAPTER_FILE = "adapter_model.safetensors"
WRAPPER = "base_model.model."  # It precedes a module's name in the names of the tensors.


def peft_recipes(model: Decoder, prefix: str) -> dict[str, Recipe]:
    """Returns a recipe for each leaf of the adapters of a model that holds shapes.

    `prefix` precedes the layers' names in transformers' model.
    """
    names = adaptable(model)
    layers = linear_layers(model)

    def locate(matrix: Matrix) -> Piece:
        name = f"{WRAPPER}{prefix}{names[matrix.layer][matrix.part]}.lora_{matrix.field.upper()}.weight"
        if matrix.field == "a":
            return Piece.transposed(name, (matrix.size, matrix.rank), (1, 0))
        piece = Piece.transposed(name, (matrix.rank, matrix.size), (1, 0))
        outputs = layers[matrix.layer].out_shape
        reordering = by_kv_head(model._tensor_names, outputs, 1)
        return piece.then(Reshape((matrix.rank, *outputs)), *reordering) if reordering else piece

    return adapter_recipes(model, locate)

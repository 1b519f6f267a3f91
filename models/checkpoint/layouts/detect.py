"""Recognises the layout of an orbax or live tree, and checks it against a model before any weight is read."""

import dataclasses
import functools
import logging
import math
import re
from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from transom.models.causal_lm import CausalLM
from transom.models.checkpoint.layouts import gemma, maxtext, maxtext_hybrids, qwix, tunix
from transom.models.checkpoint.layouts.renaming import Rename, find_root, select
from transom.models.checkpoint.recipes.parts import Part, parts_of, unmerge
from transom.models.checkpoint.recipes.reading import is_prng_key
from transom.models.checkpoint.recipes.recipe import Piece, Recipe, Shapes, needed_tensors
from transom.models.checkpoint.recipes.steps import Convert, Merge, Reshape, Shape
from transom.models.config import Config
from transom.models.layers.decoder import Decoder
from transom.models.layers.lora.adapters import adapter_leaves
from transom.models.layers.mtp import MTP_PREFIX
from transom.models.layers.quantization import projections
from transom.models.params import DTYPES, check_shapes, modules_by_path, parameters
from transom.models.side_files import CONFIG
from transom.models.tensor_names import MERGE_AXIS

logger = logging.getLogger("transom")

_MAXTEXT_EMBEDDING = "token_embedder.embedding"
_GEMMA_EMBEDDING = "embedder.input_embedding"
_NOT_FOR_TEXT = r"^(vision_encoder|audio_encoder|embedder\.(mm|audio)_\w+)\.?|(^|\.)(rngs|dropout)\."
_TRANSPOSED = ".T"
_FLOATS = (*DTYPES.values(), np.dtype(np.float64))
_VOCABULARY_SLACK = 128  # Google and Hugging Face pad Gemma's vocabulary differently.


def tree_recipes(
    where: object, model: CausalLM, tensors: Mapping[str, object], rename: Rename | None
) -> dict[str, Recipe]:
    """Returns a checked recipe for each leaf of a model that holds shapes.

    Only the shapes and dtypes of `tensors` are used. Those outside the model's part of the tree are never looked up.
    A tree that holds nothing but the model's LoRA adapters gives recipes for those alone, and one without the model's
    MTP head gives none for that.
    """
    leaves = parameters(model)
    lora = adapter_leaves(model)
    parts = _parts(model)
    own_names = {*leaves, *(part.path for leaf_parts in parts.values() for part in leaf_parts)}
    own_names = {name for name in own_names if not name.endswith(tunix.SAME_NAMES)}
    stored_names = select(where, tensors, rename, leaves)
    own_root = find_root(where, (name.removesuffix(_TRANSPOSED) for name in stored_names), own_names)
    root = find_root(where, stored_names, (_MAXTEXT_EMBEDDING, _GEMMA_EMBEDDING)) if own_root is None else own_root
    if root is None:
        root = qwix.adapters_root(where, stored_names)
    if root is None:
        sample = f", with tensors such as {min(stored_names)}" if stored_names else ""
        raise ValueError(f"{where} is in no known layout{sample}: give them the model's names with rename=")
    shapes = {
        name.removeprefix(root): tuple(getattr(tensors[stored], "shape", ()))
        for name, stored in stored_names.items()
        if name.startswith(root)
    }

    if isinstance(model, Decoder) and not any(name.startswith(MTP_PREFIX) for name in shapes):
        leaves = {name: leaf for name, leaf in leaves.items() if not name.startswith(MTP_PREFIX)}
    if own_root is None:
        locate = _foreign_layout(where, model, shapes)
        recipes = _foreign_adapters(where, model, parts, shapes) if lora else {}
        if not lora or _GEMMA_EMBEDDING in shapes:
            for name, leaf in leaves.items():
                if name not in lora:
                    recipes[name] = _recipe(name, leaf, [locate(part) for part in parts[name]])
        needed = needed_tensors(recipes)
        spare = _spare_tensors(parts)
        shapes = {name: shape for name, shape in shapes.items() if name in needed or not spare.search(name)}
    else:
        if shapes.keys() <= lora.keys():
            leaves = lora
        recipes = {name: _recipe(name, x, _own_pieces(name, x, parts[name], shapes)) for name, x in leaves.items()}

    # The check names a tensor by its whole path after `rename`, and the reader needs the path that is stored.
    expected = {root + name: shape for name, shape in needed_tensors(recipes).items()}
    check_shapes(where, expected, {root + name: shape for name, shape in shapes.items()})
    for name, recipe in recipes.items():
        pieces = tuple(dataclasses.replace(piece, tensor=stored_names[root + piece.tensor]) for piece in recipe.pieces)
        for piece in pieces:
            _check_dtype(where, piece.tensor, tensors[piece.tensor], recipe.leaf)
        recipes[name] = dataclasses.replace(recipe, pieces=pieces)
    return recipes


def stored_in_fp8(where: object, model: CausalLM, tensors: Collection[str], rename: Rename | None) -> set[str]:
    """Returns the paths of the model's projections that have a `weight_scale` in the tree."""
    leaves = parameters(model)
    names = select(where, tensors, rename, leaves)
    if not any(name.endswith(".weight_scale") for name in names):
        return set()
    root = find_root(where, names, leaves)
    return {path for path in projections(model) if f"{root}{path}.weight_scale" in names}


def _parts(model: CausalLM) -> dict[str, list[Part]]:
    """Returns the parts of each leaf. A module of the user's own has no merged ones."""
    leaves = parameters(model)
    if not isinstance(model, Decoder):
        return {name: [Part(None, name, leaf.shape)] for name, leaf in leaves.items()}
    modules = modules_by_path(model)
    return {name: parts_of(name, leaf.shape, modules) for name, leaf in leaves.items()}


def _recipe(name: str, leaf: jax.ShapeDtypeStruct, pieces: list[Piece]) -> Recipe:
    """Returns the recipe that merges a leaf's pieces.

    Each is cast before it is moved. Trainers often keep float32, and in a scanned tree the pieces of all layers wait
    on the device together.
    """
    pieces = [dataclasses.replace(piece, conversion=piece.conversion or Convert()) for piece in pieces]
    if len(pieces) == 1:
        return Recipe(leaf, tuple(pieces))
    slices = zip(pieces, unmerge(name, leaf.shape).values(), strict=True)
    return Recipe(leaf, tuple(piece.then(Reshape(shape)) for piece, shape in slices), Merge(MERGE_AXIS))


def _own_pieces(name: str, leaf: jax.ShapeDtypeStruct, parts: list[Part], shapes: Shapes) -> list[Piece]:
    """Returns a leaf's pieces in a tree with Transom's names.

    The tree may hold the leaf whole or in parts, with or without an axis for the heads, and transposed or not.
    """

    def piece(name: str, *choices: Shape) -> Piece:
        """Returns a piece with the stored shape if that is among `choices`, and otherwise with the first of them."""
        if name + _TRANSPOSED not in shapes:
            return Piece(name, shapes[name] if shapes.get(name) in choices else choices[0])
        stored = shapes[name + _TRANSPOSED][::-1]
        shape = stored if stored in choices else choices[0]
        return Piece.transposed(name + _TRANSPOSED, shape, tuple(reversed(range(len(shape)))))

    def heads_flattened(part: Part) -> Shape:
        heads_last = part.attention is not None and ".o_proj." not in part.name
        return (*part.shape[:-2], math.prod(part.shape[-2:])) if heads_last else part.shape

    if is_prng_key(leaf):  # A file holds a key's bits.
        return [piece(name, leaf.shape, jax.eval_shape(jax.random.key_data, leaf).shape)]
    if len(parts) == 1:
        return [piece(name, leaf.shape, parts[0].shape, heads_flattened(parts[0]))]
    if any(part.path in shapes or part.path + _TRANSPOSED in shapes for part in parts):
        return [piece(part.path, heads_flattened(part), part.shape) for part in parts]
    return [piece(name, leaf.shape)]


def _foreign_layout(where: object, model: CausalLM, shapes: Shapes) -> Callable[[Part], Piece]:
    """Returns a function that finds each part in a tree from MaxText, Tunix or the gemma library."""
    config = Config(model._side_files.json(CONFIG))
    family = _family(model)

    def decoder_among(families: tuple[str, ...], project: str) -> Decoder:
        if family not in families or not isinstance(model, Decoder):
            raise ValueError(f"{where} has {project}'s layout, which is read for {', '.join(families)}, not {family}")
        return model

    find: Callable[[Part], Piece]
    if _MAXTEXT_EMBEDDING in shapes:
        decoder = decoder_among(maxtext.FAMILIES + maxtext_hybrids.FAMILIES, "MaxText")
        if family in maxtext_hybrids.FAMILIES:
            find = maxtext_hybrids.MaxTextHybridLayout(decoder, shapes).locate
        else:
            find = maxtext.MaxTextLayout(where, family, decoder, config, shapes).locate
    elif _is_from_tunix(shapes):
        decoder_among(tunix.FAMILIES, "Tunix")
        find = functools.partial(tunix.locate, family, shapes)
    else:
        find = gemma.GemmaLayout(family, len(decoder_among(gemma.FAMILIES, "the gemma library").layers), shapes).locate

    def locate(part: Part) -> Piece:
        piece = find(part)
        if part.name == "embed_tokens.weight" and family in ("gemma2", "gemma3"):
            return _with_stored_vocabulary(piece, shapes[piece.tensor])
        return piece

    return locate


def _foreign_adapters(
    where: object, model: CausalLM, parts: Mapping[str, list[Part]], shapes: Shapes
) -> dict[str, Recipe]:
    """Returns the recipes for a model's adapters in another project's tree, which must be from Tunix."""
    if not _is_from_tunix(shapes):
        raise ValueError(f"{where} has no LoRA adapters that can be read: only those of Transom and Tunix can")
    assert isinstance(model, Decoder)
    return qwix.qwix_recipes(_family(model), model, parts, shapes)


def _family(model: CausalLM) -> str:
    model_type = model._side_files.json(CONFIG).get("model_type", type(model).__name__)
    return str(model_type).removesuffix("_text").removesuffix("_unified")


def _is_from_tunix(shapes: Shapes) -> bool:
    return any(name.startswith("layers.") for name in shapes)


def _with_stored_vocabulary(piece: Piece, stored: Shape) -> Piece:
    """Returns the embedding's piece, fitted to the config's vocabulary if the stored one is only padded differently.

    An added row is the mean of the others, so its token is never likelier than the average token.
    """
    rows, width = piece.shape
    if stored[1:] != (width,) or not 0 < abs(stored[0] - rows) <= _VOCABULARY_SLACK:
        return piece
    logger.info("%s has %d rows, and is fitted to the config's vocabulary of %d", piece.tensor, stored[0], rows)
    conversion = dataclasses.replace(piece.conversion or Convert(), rows=rows)
    return dataclasses.replace(piece, shape=stored, conversion=conversion)


def _spare_tensors(parts: Mapping[str, list[Part]]) -> re.Pattern[str]:
    """Returns a pattern for the tensors that another project's tree may hold beside the model's.

    Those are other modalities, RNG streams, and the K and V projections of layers that share another layer's KV cache.
    """
    sharing = {first.layer for first, *_ in parts.values() if first.attention and first.attention.shares is not None}
    return re.compile("|".join([_NOT_FOR_TEXT, *(rf"^layer[_s.]+{index}\.attn\.(kv?_|_?key_)" for index in sharing)]))


def _check_dtype(where: object, name: str, x: object, leaf: jax.ShapeDtypeStruct) -> None:
    """Raises unless `x` is an array that can be cast to the leaf's dtype without changing its meaning."""
    dtype = getattr(x, "dtype", None)
    is_float = jnp.issubdtype(leaf.dtype, np.floating)
    if dtype is None:
        fits = False
    elif is_float:
        fits = dtype == leaf.dtype or dtype in _FLOATS
    elif is_prng_key(leaf):
        fits = dtype == (leaf.dtype if getattr(x, "shape", ()) == leaf.shape else np.uint32)
    else:
        fits = jnp.issubdtype(dtype, np.integer) or dtype == leaf.dtype
    if not fits:
        needed = "floats of at least 16 bits" if is_float else leaf.dtype
        found = type(x).__name__ if dtype is None else dtype
        raise ValueError(f"{where}: {name} must be an array of {needed}, got {found}")

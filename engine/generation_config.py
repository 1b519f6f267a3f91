"""What a checkpoint says about generation: its default sampling and its end-of-sequence tokens."""

import logging
import math

from transom.engine.checks import check_int
from transom.engine.sampling_params import SamplingParams
from transom.engine.tokenizer import Tokenizer
from transom.models.config import Config
from transom.models.files import CONFIG, GENERATION_CONFIG, SideFiles

logger = logging.getLogger("transom")

# Settings that Transom cannot apply, each with the value at which it does nothing.
_NEUTRAL = {"num_beams": 1, "max_length": None, "typical_p": 1, "no_repeat_ngram_size": 0}
# Its names for the fields of SamplingParams.
_ALWAYS = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "repetition_penalty": "repetition_penalty"}
_WHEN_SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}


def default_sampling_params(files: SideFiles) -> SamplingParams:
    """`generation_config.json` as sampling settings. As in transformers, it is greedy unless it asks to sample."""
    if files.get(GENERATION_CONFIG) is None:
        return SamplingParams()
    config = Config(files.json(GENERATION_CONFIG), GENERATION_CONFIG)
    if unapplied := [key for key, neutral in _NEUTRAL.items() if config.get(key, neutral) != neutral]:
        logger.warning("%s sets %s, which Transom does not apply", GENERATION_CONFIG, ", ".join(unapplied))
    try:
        samples = config.flag("do_sample")
        names = _ALWAYS | _WHEN_SAMPLING if samples else _ALWAYS
        given = {ours: config.get(theirs) for theirs, ours in names.items() if config.get(theirs) is not None}
        if suppressed := config.get("suppress_tokens"):
            if not isinstance(suppressed, list):
                raise config.error("suppress_tokens", "must be a list of ids")
            given["logit_bias"] = {check_int("each of suppress_tokens", token, 0): -math.inf for token in suppressed}
        return SamplingParams(**given if samples else given | {"temperature": 0.0})
    except ValueError as error:
        raise ValueError(f"{GENERATION_CONFIG} cannot be applied: {error}") from None


def open_tokenizer(files: SideFiles) -> Tokenizer | None:
    return None if files.get("tokenizer.json") is None else Tokenizer(files)


def eos_token_ids(files: SideFiles, tokenizer: Tokenizer | None) -> frozenset[int]:
    """Every id that any of the checkpoint's files calls an end: chat models often name the turn's end in only one."""
    ids = {tokenizer.eos_token_id} if tokenizer and tokenizer.eos_token_id is not None else set()
    config, generation = (Config(files.json(name), name) for name in (CONFIG, GENERATION_CONFIG))
    for each in (config, config.section("text_config"), generation):
        name, value = each.name, each.get("eos_token_id")
        listed = value if isinstance(value, list) else [value]
        ids |= {check_int(f"eos_token_id in {name}", token, -1) for token in listed if token is not None}
    return frozenset(ids)

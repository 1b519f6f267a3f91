"""What a checkpoint says about generation: its default sampling and its end-of-sequence tokens."""

import logging

from transom.engine.checks import check_int
from transom.engine.sampling_params import SamplingParams
from transom.engine.tokenizer import Tokenizer
from transom.models.config import Config
from transom.models.files import CONFIG, GENERATION_CONFIG, SideFiles

logger = logging.getLogger("transom")

# Settings that Transom cannot apply, each with the value at which it does nothing.
_NEUTRAL = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "num_beams": 1, "max_length": None}


def default_sampling_params(files: SideFiles) -> SamplingParams:
    """`generation_config.json` as sampling settings. As in transformers, it is greedy unless it asks to sample."""
    if files.get(GENERATION_CONFIG) is None:
        return SamplingParams()
    config = Config(files.json(GENERATION_CONFIG), GENERATION_CONFIG)
    if unapplied := [key for key, neutral in _NEUTRAL.items() if config.get(key, neutral) != neutral]:
        logger.warning("%s sets %s, which Transom does not apply", GENERATION_CONFIG, ", ".join(unapplied))
    try:
        temperature = config.get("temperature", 1.0) if config.flag("do_sample") else 0.0
        return SamplingParams(temperature=temperature, max_tokens=config.get("max_new_tokens"))
    except ValueError as error:
        raise ValueError(f"{GENERATION_CONFIG} cannot be applied: {error}") from None


def eos_token_ids(files: SideFiles, tokenizer: Tokenizer | None) -> frozenset[int]:
    """Every id that any of the checkpoint's files calls an end: chat models often name the turn's end in only one."""
    ids = {tokenizer.eos_token_id} if tokenizer and tokenizer.eos_token_id is not None else set()
    for name in (CONFIG, GENERATION_CONFIG):
        value = files.json(name).get("eos_token_id")
        listed = value if isinstance(value, list) else [value]
        ids |= {check_int(f"eos_token_id in {name}", token, -1) for token in listed if token is not None}
    return frozenset(ids)

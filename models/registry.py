"""Which family builds which `model_type`."""

import numpy as np

from transom.models.causal_lm import CausalLM
from transom.models.config import Config
from transom.models.files import CONFIG, SideFiles
from transom.models.gemma3 import build_gemma3
from transom.models.llama import build_llama

FAMILIES = {"gemma3_text": build_gemma3, "llama": build_llama}


def build_model(files: SideFiles, dtype: np.dtype) -> CausalLM:
    """The model that the config describes, with shapes in place of its arrays."""
    config = Config(files.json(CONFIG))
    build = FAMILIES.get(str(config.get("model_type")))
    if build is None:
        raise config.error("model_type", f"is not a supported architecture ({', '.join(FAMILIES)})")
    if config.get("quantization_config"):
        raise ValueError("config.json has a quantization_config: quantised checkpoints are not supported")
    model = build(config, dtype)
    model.side_files = files
    return model

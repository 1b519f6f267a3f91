"""Reads and writes PEFT's `adapter_config.json`, and refuses by name what is not plain LoRA."""

import collections
import re
from collections.abc import Mapping
from typing import Any

from transom.models.config import Config
from transom.models.layers.lora.adapters import Targets, is_target
from transom.models.layers.lora.layer import LoRASpec
from transom.models.side_files import Origin

ADAPTER_CONFIG = "adapter_config.json"
_READ = (
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "bias", "init_lora_weights"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
)
# These do not change a trained adapter's result, or do so only together with a field that is refused.
_HARMLESS = (
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
)
# The other initialisations, such as PiSSA, OLoRA and LoftQ, change the base weights each time that PEFT loads them.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
_MERGE_INSTEAD = "save the result of PEFT's merge_and_unload() to a new folder, and load that"


class PeftConfig:
    """A checked LoRA config. It says which modules have an adapter, and with which rank and alpha.

    Attributes:
        base: The model that the adapter was trained on, if the config names one.
    """

    def __init__(self, config: Config) -> None:
        _check_is_plain_lora(config)
        self._config = config.with_defaults(r=8, lora_alpha=8)
        self._targets = _names(config, "target_modules")
        self._excluded = _names(config, "exclude_modules")
        if not self._targets:
            raise ValueError(f"{config.name} has no 'target_modules'")
        self._layers = _listed(config, "layers_to_transform", int)
        self._layer_lists = _listed(config, "layers_pattern", str)
        for key in ("base_model_name_or_path", "revision"):
            if not isinstance(config.get(key, ""), str):
                raise config.error(key, "must be a string")
        name = config.get("base_model_name_or_path")
        self.base = Origin(name, config.get("revision") or None) if name else None

    @property
    def max_rank(self) -> int:
        """The largest rank that the config gives any module."""
        patterns = self._config.section("rank_pattern")
        return max([self._config.size("r"), *map(patterns.size, patterns.fields)])

    def spec_of(self, module: str) -> LoRASpec | None:
        """Returns the settings of the adapter on the module with this whole name, or None if it has none."""
        try:
            if not self._selects(module):
                return None
            ranks, rank_key = self._lookup("rank_pattern", "r", module)
            alphas, alpha_key = self._lookup("alpha_pattern", "lora_alpha", module)
        except re.error as error:
            raise ValueError(f"{self._config.name}: {error.pattern!r} is not a valid regular expression") from None
        return LoRASpec(ranks.size(rank_key), alphas.number(alpha_key), self._config.flag("use_rslora"))

    def _selects(self, module: str) -> bool:
        if is_target(self._excluded, module) or not is_target(self._targets, module):
            return False
        if not self._layers or isinstance(self._targets, str) or module in self._targets:
            return True
        numbered = (re.search(rf"(?:^|\.){name}\.(?P<layer>\d+)\.", module) for name in self._layer_lists or ["[^.]*"])
        found = next(filter(None, numbered), None)
        return found is not None and int(found["layer"]) in self._layers

    def _lookup(self, patterns_key: str, default_key: str, module: str) -> tuple[Config, str]:
        """Returns where a module's value is: under the first pattern that fits its name's end, or else the default."""
        patterns = self._config.section(patterns_key)
        for pattern in patterns.fields:
            if re.match(rf"(.*\.)?({pattern})$", module):
                return patterns, pattern
        return self._config, default_key


def config_fields(specs: Mapping[str, LoRASpec], base: Origin | None) -> dict[str, Any]:
    """Returns the config for adapters on the modules with these whole names.

    It lists each module, since PEFT takes a short name such as `up_proj` to mean an MoE model's experts too.
    """
    if len({spec.use_rslora for spec in specs.values()}) > 1:
        raise ValueError("some of the adapters use rsLoRA and others do not, which PEFT cannot describe")
    [(usual, _)] = collections.Counter(specs.values()).most_common(1)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name if base else None,
        "revision": base.revision if base else None,
        "r": usual.rank,
        "lora_alpha": _plain(usual.alpha),
        "use_rslora": usual.use_rslora,
        "rank_pattern": {name: spec.rank for name, spec in specs.items() if spec.rank != usual.rank},
        "alpha_pattern": {name: _plain(spec.alpha) for name, spec in specs.items() if spec.alpha != usual.alpha},
        "target_modules": list(specs),
        "bias": "none",
        "inference_mode": True,
    }


def _plain(number: float) -> float:
    return int(number) if number.is_integer() else number


def _check_is_plain_lora(config: Config) -> None:
    """Raises for each field that is turned on and is not known to be harmless, so that a new variant is refused too."""
    if config.get("peft_type") != "LORA":
        raise config.error("peft_type", f"is not supported, and LORA is: {_MERGE_INSTEAD}")
    if config.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
        raise config.error("task_type", "is not supported: it must be CAUSAL_LM")
    if config.get("bias", "none") != "none":
        raise config.error("bias", f"is not supported: {_MERGE_INSTEAD}")
    if config.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
        raise config.error("init_lora_weights", f"may change the base weights too: {_MERGE_INSTEAD}")
    for key, value in config.fields.items():
        if value and key not in (*_READ, *_HARMLESS):
            raise config.error(key, f"is not supported: {_MERGE_INSTEAD}")


def _names(config: Config, key: str) -> Targets:
    """Returns a field that is a regular expression or a list of names."""
    value = config.get(key)
    return value if isinstance(value, str) else _listed(config, key, str)


def _listed(config: Config, key: str, kind: type) -> list[Any]:
    """Returns a field that is one value of a type, or a list of them, as a list."""
    value = config.get(key, [])
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, kind) for each in values):
        raise config.error(key, f"must be one {kind.__name__} or a list of them")
    return [each for each in values if each != ""]

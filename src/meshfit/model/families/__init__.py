"""One reader for each model family. Defaults are those of its config class in transformers."""

from collections.abc import Callable

from meshfit.errors import did_you_mean, nearest
from meshfit.model.architecture import Architecture
from meshfit.model.config import Config
from meshfit.model.families import deepseek, dense, gpt, qwen, sparse, state_space
from meshfit.model.families.lacks import known_lacks
from meshfit.model.quantisation import read_quantisation

Reader = Callable[[Config], Architecture]

_DECODERS: dict[str, Reader] = {
    family: reader
    for group in (deepseek, dense, gpt, qwen, sparse, state_space)
    for family, reader in group.READERS.items()
}
# Multimodal families, each with the family of a `text_config` that names none.
_WRAPPERS = {
    "gemma3": "gemma3_text",
    "kimi_k25": "deepseek_v3",
    "llama4": "llama4_text",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
FAMILIES = tuple(sorted(_DECODERS | _WRAPPERS))


def read_architecture(
    config: Config, name: str, read_unknown: Reader | None = None
) -> Architecture:
    text = _language_model(config) if family_of(config) in _WRAPPERS else config
    reader = _DECODERS.get(family_of(text), read_unknown)
    if reader is None:
        family = family_of(text)
        raise text.error(
            "model_type",
            f"meshfit has no reader for {family!r} models.{suggest_family(family)} Other families "
            "are read through transformers, which comes with the train extra. Its own readers "
            f"are for {', '.join(FAMILIES)}.",
        )
    model = reader(text)
    lacks = model.lacks or known_lacks(family_of(text), text)
    return model.replace(name=name, quantisation=read_quantisation(config), lacks=lacks)


def family_of(config: Config) -> str:
    family = config.values.get("model_type")
    if not isinstance(family, str):
        raise config.error("model_type", "this key is required. Is this a model's config.json?")
    return family


def suggest_family(family: str) -> str:
    return did_you_mean(nearest(family, FAMILIES, 0.8))


def _language_model(config: Config) -> Config:
    """The decoder of a multimodal checkpoint, without its vision tower."""
    wrapper, text = family_of(config), config.values.get("text_config")
    if text is None and wrapper == "qwen2_5_vl":  # Published with the keys at the top level.
        return config.with_values(model_type=_WRAPPERS[wrapper])
    if not isinstance(text, dict):
        raise config.error("text_config", "must hold the language model's dimensions.")
    tying = {key: value for key, value in config.values.items() if key == "tie_word_embeddings"}
    values = tying | text
    if values.get("model_type", wrapper) == wrapper:
        values["model_type"] = _WRAPPERS[wrapper]
    return Config(values, f"{config.source}, text_config")

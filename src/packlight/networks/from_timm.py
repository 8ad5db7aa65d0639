"""timm's models that are named by a Hugging Face repository or by a folder."""

import os
import re
from typing import Any

from packlight.errors import PacklightError


def names_a_repository(name: str) -> bool:
    """Whether this is one of timm's `hf-hub:OWNER/MODEL` or `local-dir:FOLDER` names."""
    return bool(re.match("hf-hub:|local-dir:|hf_hub:.*/", name))


def read_repository(name: str) -> tuple[str, dict[str, Any], Any]:
    """Return the architecture, its arguments, and the `PretrainedCfg` that says where the weights are."""
    from timm.models import PretrainedCfg, get_pretrained_cfg, resolve_model_input_args

    source, _, place = name.partition(":")
    try:
        found = resolve_model_input_args(f"{source}:{os.path.expanduser(place)}")  # noqa: PTH111  No path.
    except Exception as error:  # From the network, the disk, or a config.json that is not timm's.
        cause = str(error).strip().partition("\n")[0]
        raise PacklightError(
            f"cannot read timm's config.json of backbone {name!r}: {type(error).__name__}: {cause}"
        ) from error
    architecture, published = found["model_name"], PretrainedCfg(**found["pretrained_cfg"])
    arguments = found.get("pretrained_model_args", {})
    # A pack is rebuilt from the architecture alone, so the run's own image size must be among its arguments.
    published.fixed_input_size |= (get_pretrained_cfg(architecture) or published).fixed_input_size
    if published.fixed_input_size:
        arguments.pop("img_size", None)
    return architecture, arguments, published

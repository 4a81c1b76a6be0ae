"""The two ways to get a pipeline."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inference.pipeline import Pipeline


def load(*overrides: str, **components: Any) -> "Pipeline":
    """A pipeline from the command line's overrides.

    `reuse`, `kv`, `text_encoder`, `vae` and `denoiser` can be given as objects, in place of their configs.
    """
    from inference.config.compose import compose

    settings = compose(overrides)
    from inference.pipeline import Pipeline

    return Pipeline(settings, overrides=overrides, **components)


def load_magi_config(
    path: str | os.PathLike[str],
    special_tokens: str | os.PathLike[str] | None = None,
    flags: Sequence[str] = (),
    flowcache: Mapping[str, Any] | None = None,
    overrides: Sequence[str] = (),
) -> "Pipeline":
    """A pipeline from MAGI-1's JSON config, its environment flags that are on, and FlowCache's settings."""
    from inference.config.upstream import magi_overrides

    return load(*magi_overrides(path, special_tokens, flags, flowcache), *overrides)

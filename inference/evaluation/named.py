"""The metrics that `--metric` takes by name. Nothing heavy is imported until one is loaded."""

from collections.abc import Callable

NAMES = ("vmaf", "lpips", "drift", "motion")
WITHOUT_REFERENCE = ("drift", "motion")
"""These are functions of (frames); the others are of (frames, reference)."""


def load_named(name: str) -> Callable[..., float]:
    """Loads its network, if it has one."""
    if name == "vmaf":
        from inference.evaluation.vmaf import vmaf

        return vmaf
    if name == "motion":
        from inference.evaluation.motion import motion

        return motion
    from inference.evaluation.learned import Drift, Lpips

    return Lpips() if name == "lpips" else Drift()

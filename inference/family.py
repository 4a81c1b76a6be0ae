"""The public names for writing a model family. docs/methods.md shows how."""

from inference.core.cost import Cost
from inference.core.family import Diffusion, Family, Inputs
from inference.core.geometry import Geometry
from inference.core.rotation import TimeRotation
from inference.core.run import Caption, Heads, Positions, Route, Run
from inference.core.schedule import Schedule
from inference.core.settings import ModelSettings

__all__ = [
    "Caption",
    "Cost",
    "Diffusion",
    "Family",
    "Geometry",
    "Heads",
    "Inputs",
    "ModelSettings",
    "Positions",
    "Route",
    "Run",
    "Schedule",
    "TimeRotation",
]

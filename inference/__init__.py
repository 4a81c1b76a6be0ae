"""magiflow: MAGI-1 video generation. Importing it is quick; torch loads with the first pipeline."""

from inference.api import load, load_magi_config
from inference.errors import InputError, MagiflowWarning

__all__ = ["InputError", "MagiflowWarning", "load", "load_magi_config"]

"""Which scheme some settings ask for."""

from inference.core.settings import Settings
from inference.quant.fp8 import Fp8Format
from inference.quant.int4 import Int4Format
from inference.quant.int8 import Int8Format
from inference.quant.options import quant_options
from inference.quant.scheme import Scheme


def scheme_named(name: str, group_size: int) -> Scheme | None:
    schemes: dict[str, Scheme] = {"fp8": Fp8Format(), "int8": Int8Format(), "int4": Int4Format(group_size)}
    return schemes.get(name)


def format_for(settings: Settings) -> Scheme | None:
    """How the DiT will hold its large linears; None if unquantised. Reads no weights."""
    options = quant_options(settings)
    return scheme_named(settings.model.stored_scheme or options.scheme, options.group_size)

"""What magiflow raises and warns about when the cause lies in what the user asked for."""


class InputError(ValueError):
    """A bad setting or file. The message names the value and the remedy, so no traceback is needed."""


class MagiflowWarning(UserWarning):
    """The run goes on, but its result may not be what the user expects."""

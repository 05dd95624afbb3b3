"""How a definition declines an equation."""


class Unsupported(Exception):
    """Raised while tracing a definition, to leave its equation to XLA.

    The message is shown to the user as the reason.
    """

"""Stand-ins for a callback that is yet to be set."""


def nobody(*_: object) -> None:
    pass


def never() -> bool:
    return False

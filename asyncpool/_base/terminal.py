"""Keeps users' text from acting on a terminal."""


def printable(text: str) -> str:
    """Spell out newlines, escape codes and other control characters."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)

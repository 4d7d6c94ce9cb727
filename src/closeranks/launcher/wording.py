"""Phrases that the launcher's messages share."""


def counted(count: int, noun: str, plural: str = "") -> str:
    """Such as "1 rank" or "3 ranks"."""
    return f"{count} {noun if count == 1 else plural or noun + 's'}"

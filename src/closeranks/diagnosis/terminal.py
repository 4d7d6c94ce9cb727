"""Where the launcher finds `safe_text`."""

from closeranks._terminal import safe_text

__all__ = ["safe_text"]

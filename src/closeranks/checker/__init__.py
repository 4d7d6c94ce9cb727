"""The static check for reads of global group state. It imports nothing that it reads.

`statements` and `expressions` walk one file along every path and work out what each name may stand for;
`modules` follows names into other files; `reads` holds the result against `rules`; `run` ties it together.
"""

from closeranks.checker.model import UnusableInputError
from closeranks.checker.run import check

__all__ = ["UnusableInputError", "check"]

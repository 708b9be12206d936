"""What the optional mypyc build needs. `setup.py` lists the modules that it compiles."""

from typing import TYPE_CHECKING, TypeAlias

# Where a plain `float` would have mypyc turn a user's int into a float, and lose digits.
Number: TypeAlias = int | float

if TYPE_CHECKING:
    from mypy_extensions import mypyc_attr as mypyc_attr
else:

    def mypyc_attr(**_):
        """Only the compiler reads these, so they are worth no dependency."""
        return lambda cls: cls

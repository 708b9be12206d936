"""The number types of the compiled build, and how finely the pool tells times apart.

`setup.py` lists the modules that mypyc compiles. They give the imports that every job uses a
`Final` alias, such as `_Task`, since compiled code looks up any other global by name, each time.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, TypeAlias

# Where a plain `float` would have mypyc turn a user's int into a float, and lose digits.
Number: TypeAlias = int | float

# Two of these take the room of one `int` in a compiled object.
if TYPE_CHECKING:
    from mypy_extensions import i32 as i32
else:
    i32 = int


# Times this close are equal: sums of floats are not exact.
EPSILON: Final = 1e-9
CLOCK_TICK: Final = 0.001  # uvloop's

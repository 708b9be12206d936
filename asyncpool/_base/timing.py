"""How finely the pool tells times apart."""

from typing import Final

# Times this close are equal: sums of floats are not exact.
EPSILON: Final = 1e-9
CLOCK_TICK: Final = 0.001  # uvloop's

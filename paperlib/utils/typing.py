"""Type aliases shared by all packages."""

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float64]
SeedLike = int | np.random.Generator | None

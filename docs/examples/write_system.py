"""Write a system as a user might have it: A in Matrix Market format, and b in NumPy's."""

import numpy as np
from scipy.io import mmwrite
from scipy.linalg import hilbert
from scipy.sparse import diags_array

size = 1000
mmwrite("poisson.mtx", diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size)))
np.save("b.npy", np.sin(np.arange(size) / size))

# This matrix is too ill-conditioned for single precision.
np.save("hilbert.npy", hilbert(9))

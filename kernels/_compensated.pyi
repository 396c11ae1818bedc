from solvemeter.kernels.arrays import Doubles

def add_compensated_product(
    high: Doubles, low: Doubles, a: Doubles, x_transposed: Doubles
) -> None: ...

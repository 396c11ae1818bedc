INSTRUCTIONS_PER_MIX: int
LOADS_PER_MIX: int
STORES_PER_MIX: int
BRANCHES_PER_MIX: int
CYCLES_PER_CHAIN: int

def mix(iterations: int) -> None: ...
def chain(iterations: int) -> None: ...

class Panel:
    start: int
    stop: int

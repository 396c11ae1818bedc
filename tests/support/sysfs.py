"""A sysfs tree that tests fill, and drive at a known power."""

import threading
import time
from contextlib import contextmanager


class Sysfs:
    def __init__(self, root):
        self.root = root

    def write(self, folder, **files):
        path = self.root / folder
        path.mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (path / f".{name}").write_text(f"{value}\n")
            (path / f".{name}").replace(path / name)

    def zone(self, index, name, joules=0.0, range_joules=262143.0, kind="intel-rapl"):
        self.write(
            f"class/powercap/{kind}:{index}",
            name=name,
            energy_uj=int(joules % range_joules * 1e6),
            max_energy_range_uj=int(range_joules * 1e6),
        )

    @contextmanager
    def driven(self, joules_at, range_joules=262143.0):
        """A package whose counter shows `joules_at(monotonic seconds)`."""
        self.zone(0, "package-0", joules_at(time.monotonic()), range_joules)
        stopping = threading.Event()

        def drive():
            while not stopping.wait(0.0005):
                microjoules = int(joules_at(time.monotonic()) % range_joules * 1e6)
                self.write("class/powercap/intel-rapl:0", energy_uj=microjoules)

        thread = threading.Thread(target=drive)
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()

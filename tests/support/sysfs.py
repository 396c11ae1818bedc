"""A sysfs tree that tests fill."""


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

"""A sysfs tree that tests fill."""

UNLIMITED = ({800, 3000}, 150)


class Sysfs:
    def __init__(self, root):
        self.root = root

    def write(self, folder, **files):
        path = self.root / folder
        path.mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (path / f".{name}").write_text(f"{value}\n")
            (path / f".{name}").replace(path / name)

    def adjustable(self):
        """Two CPUs that run at 800 to 3000 MHz, and a package that is capped at 150 W."""
        span = {"cpuinfo_min_freq": 800_000, "cpuinfo_max_freq": 3_000_000}
        span |= {"scaling_min_freq": 800_000, "scaling_max_freq": 3_000_000}
        for cpu in (0, 1):
            self.write(f"devices/system/cpu/cpufreq/policy{cpu}", **span)
        cap = {"constraint_0_power_limit_uw": 150_000_000, "enabled": 1}
        self.write("class/powercap/intel-rapl:0", name="package-0", **cap)

    def limits(self):
        """The CPUs' floors and ceilings in MHz, and the cap in watts."""
        frequencies = sorted(self.root.glob("devices/system/cpu/cpufreq/*/scaling_m*_freq"))
        cap = self.root / "class/powercap/intel-rapl:0/constraint_0_power_limit_uw"
        megahertz = {int(path.read_text() or 0) // 1000 for path in frequencies}
        return megahertz, int(cap.read_text() or 0) // 10**6

    def zone(self, index, name, joules=0.0, range_joules=262143.0, kind="intel-rapl"):
        self.write(
            f"class/powercap/{kind}:{index}",
            name=name,
            energy_uj=int(joules % range_joules * 1e6),
            max_energy_range_uj=int(range_joules * 1e6),
        )

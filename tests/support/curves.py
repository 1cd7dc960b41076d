"""Made-up jobs whose delays follow tables 3.4 to 3.8 of Lin's thesis (2023), with noise."""

from dataclasses import dataclass

from jobcore.records import Usage
from support.deciding import made_up_run

GIB = 1024


@dataclass(frozen=True)
class Curve:
    seconds: float
    delays: tuple  # (GiB, swap delay over the elapsed time with no limit), from the demand down
    hot_gib: float  # the thesis has none; this is where its curve turns steep
    node_gib: int
    slots: int

    @property
    def demand_mib(self):
        return self.delays[0][0] * GIB

    def delay(self, mib):
        """Straight between the table's rows, and steeply up beyond the last."""
        for (high, less), (low, more) in zip(self.delays, self.delays[1:]):
            if mib >= low * GIB:
                return max(less + (more - less) * (high - mib / GIB) / (high - low), 0)
        return (self.delays[-1][1] + 1) * (self.delays[-1][0] * GIB / mib) ** 4 - 1

    def cost_s(self, parallelism):
        return self.seconds * (1 + self.delay(self.node_gib * GIB // parallelism)) / parallelism

    def run(self, mib, at, random, *, foreign=0.0, noise=0.03, **more):
        """One job with this much memory. `foreign` is the share of its time that others hold its CPU."""
        work_s = self.seconds * random.gauss(1, noise)
        delay_s = self.seconds * self.delay(mib) * random.gauss(1, 2 * noise)
        usage = Usage(
            exit_code=0,
            elapsed_s=work_s * (1 + foreign) + delay_s,
            cpu_s=work_s,
            demand_mib=self.demand_mib,
            hot_mib=None if delay_s else self.hot_gib * GIB,
            cpu_delay_s=foreign * work_s,
            swapin_delay_s=delay_s,
        )
        fields = {"asked_mib": 64 * GIB, "usage": usage, "ended": at + usage.elapsed_s, **more}
        return made_up_run(self.demand_mib, at, **fields)


def _curve(seconds, limits, delays, *rest):
    return Curve(seconds, tuple(zip(limits, delays)), *rest)


CURVES = {
    "3.4 test1": _curve(
        900, (2.22, 2, 1.75, 1.5, 1.25, 1, 0.75, 0.5), (0, 0.02, 0.05, 0.07, 0.13, 0.41, 0.7, 0.78), 0.75, 30, 32
    ),
    "3.5 network": _curve(871, (2.15, 0.98, 0.78, 0.59), (0, 0.198, 0.321, 0.433), 0.5, 30, 32),
    "3.5 NVMe": _curve(865, (2.15, 0.98, 0.78, 0.59), (0, 0.027, 0.062, 0.122), 0.5, 30, 32),
    "3.6 network": _curve(1098, (26, 24, 22, 20, 18), (0, 0.203, 0.856, 2.168, 4.573), 22, 234, 32),
    "3.6 NVMe": _curve(1072, (26, 24, 22, 20, 18), (0, 0.058, 0.199, 0.441, 0.813), 22, 234, 32),
    "3.7 network": _curve(538, (9, 8.5, 8, 7, 6), (0, 1, 3.78, 6.51, 18.99), 8.8, 50, 8),
    "3.7 NVMe": _curve(529, (9, 8, 7, 6), (0, 0.13, 1.357, 4.168), 8.8, 50, 8),
    "3.8 NVMe": _curve(1651, (26, 23.4, 21.27), (0, 0.015, 0.036), 16, 234, 32),
}

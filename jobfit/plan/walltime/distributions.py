"""Named and fitted laws of the run time. The defaults are the nine of Honoré's slides, one of them corrected."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from scipy import integrate, stats

from jobcache.learning.walltime.planning import Duration
from jobcore.errors import InputError
from jobcore.site.strict_yaml import suggest
from jobfit.logs.tables.values import CellFormat

H = 3600.0
TAIL = 1e-7  # the share of an unbounded distribution that is cut off
MOST_FITTED = 20_000
_FAMILIES: dict[str, tuple[dict[str, float], Callable[..., Any]]] = {
    "exponential": ({"mean": 0.75 * H}, lambda mean, **_: stats.expon(scale=mean)),
    "weibull": ({"scale": 0.375 * H, "shape": 0.5}, lambda scale, shape, **_: stats.weibull_min(shape, scale=scale)),
    "gamma": ({"scale": 0.25 * H, "shape": 3}, lambda scale, shape, **_: stats.gamma(shape, scale=scale)),
    "lognormal": (
        {"median": math.exp(-0.789) * H, "sigma": 1},
        lambda median, sigma, **_: stats.lognorm(sigma, scale=median),
    ),
    "pareto": ({"low": 0.5 * H, "shape": 3}, lambda low, shape, **_: stats.pareto(shape, scale=low)),
    "truncated-normal": (
        {"mean": 0.711 * H, "deviation": math.sqrt(0.17) * H, "high": 4 * H},
        lambda mean, deviation, **_: stats.norm(mean, deviation),
    ),
    "uniform": ({"high": 1.5 * H}, lambda high, **_: stats.uniform(0, high)),
    "beta": ({"a": 2, "b": 2 / 3, "high": H}, lambda a, b, low, high: stats.beta(a, b, low, high - low)),
    "bounded-pareto": (
        {"low": 0.233 * H, "high": 5 * H, "shape": 1},
        lambda low, shape, **_: stats.pareto(shape, scale=low),
    ),
}


@dataclass(frozen=True)
class Continuous:
    """A SciPy distribution of the run time, truncated to between `low_s` and `high_s`."""

    name: str
    parameters: dict[str, float]
    law: Any
    low_s: float
    high_s: float

    def survival(self, times: Sequence[float]) -> Sequence[float]:
        chances = self.law.sf([self.low_s, self.high_s, *times])
        return list(((chances[2:] - chances[1]) / (chances[0] - chances[1])).clip(0, 1).tolist())

    @functools.cached_property
    def mean_s(self) -> float:
        middle = [min(max(self.law.median(), self.low_s), self.high_s)]
        return self.low_s + float(
            integrate.quad(lambda t: self.survival([t])[0], self.low_s, self.high_s, points=middle)[0]
        )

    def __str__(self) -> str:
        return f"{self.name}:{','.join(f'{key}={value:.6g}' for key, value in self.parameters.items())}"


def named(name: str, **given: float) -> Continuous:
    """Return the distribution of this name, with defaults for the parameters that are not given."""
    if name not in _FAMILIES:
        raise InputError(f'there is no distribution "{name}"; {suggest(name, list(_FAMILIES))}')
    defaults, make = _FAMILIES[name]
    if unknown := given.keys() - {*defaults, "low", "high"}:
        raise InputError(
            f'{name} has no parameter "{min(unknown)}"; it takes {", ".join({**defaults, "low": 0, "high": 0})}'
        )
    parameters = {**defaults, **given}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        law = make(**{"low": 0.0, **parameters})
        low_s, high_s = parameters.get("low", 0.0), parameters.get("high") or float(law.isf(TAIL))
        if not (0 <= low_s < high_s < 1e12 and law.sf(low_s) - law.sf(high_s) > 1e-12):
            raise InputError(f"these parameters leave {name} no run times; each must be above 0, and low below high")
    return Continuous(name, parameters, law, low_s, high_s)


def parse(text: str) -> Continuous:
    """Parse a distribution such as weibull:scale=0.375h,shape=0.5. A time with no unit is in seconds."""
    name, _, rest = text.lower().partition(":")
    try:
        given = {
            key.strip(): CellFormat().seconds(value.strip())
            for key, _, value in (p.partition("=") for p in rest.split(",") if p)
        }
    except ValueError as error:
        raise InputError(f"--distribution: {error}; write it like weibull:scale=20m,shape=0.5") from None
    return named(name, **given)


def fit(name: str, runs: Sequence[Duration]) -> Continuous:
    """Fit the named family by maximum likelihood. `best` takes the family with the least Akaike criterion."""
    runs = [run for run in runs[-MOST_FITTED:] if run.seconds > 0]
    whole, stopped = ([run.seconds for run in runs if run.stopped == kind] for kind in (False, True))
    if len(set(whole)) < 3:
        raise InputError("a fit needs three different run times; leave out --fit")
    if name != "best":
        named(name)
    scored = []
    for family in _FAMILIES if name == "best" else [name]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                law = named(family, **_estimate(family, whole, stopped))
            except (InputError, ValueError, RuntimeError):
                continue
            held = math.log(law.law.sf(law.low_s) - law.law.sf(law.high_s))
            likelihood = law.law.logpdf(whole).sum() + law.law.logsf(stopped).sum() - len(runs) * held
        if math.isfinite(likelihood):
            scored.append((len(law.parameters) - likelihood, family, law))
    if not scored:
        raise InputError(f"{name} does not fit these run times; try --fit best, or leave it out")
    return min(scored)[2]


def _estimate(family: str, whole: list[float], stopped: list[float]) -> dict[str, float]:
    """Return the family's fitted parameters. Its bounds lie a little outside the runs, since the next run may too."""
    data = stats.CensoredData(whole, right=stopped) if stopped else whole
    longest_s = max(*whole, *stopped)
    slack_s = (longest_s - min(whole)) / (len(whole) - 1)
    low_s, high_s = max(min(whole) - slack_s, min(whole) / 2), longest_s + slack_s
    if family == "exponential":
        return {"mean": stats.expon.fit(data, floc=0)[1]}
    if family in ("weibull", "gamma", "lognormal"):
        shape, _, scale = {"weibull": stats.weibull_min, "gamma": stats.gamma, "lognormal": stats.lognorm}[family].fit(
            data, floc=0
        )
        return {"median": scale, "sigma": shape} if family == "lognormal" else {"scale": scale, "shape": shape}
    if family in ("pareto", "bounded-pareto"):
        shape = stats.pareto.fit(data, floc=0, fscale=low_s)[0]
        return {"low": low_s, "shape": shape, **({"high": high_s} if family == "bounded-pareto" else {})}
    if family == "truncated-normal":
        mean, deviation = stats.norm.fit(data)
        return {"mean": mean, "deviation": deviation, "high": max(mean + 6 * deviation, high_s)}
    shapes = dict(zip("ab", stats.beta.fit(data, floc=low_s, fscale=high_s - low_s))) if family == "beta" else {}
    return {**shapes, "low": low_s, "high": high_s}

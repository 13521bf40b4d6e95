"""What a study measured, set beside what its source reports."""

import math
from typing import Any, NamedTuple

from scst_jax.reports import Table, number, span
from scst_jax.stats import Estimate, Values, binomial, interval

RULE = (
    "Each claim has a range, fixed beforehand, in which the source would be borne out. The verdict is "
    "'agrees' if the whole 95% interval (or an exact value) lies in it, 'disagrees' if none of it does, and "
    "'inconclusive' otherwise. It is 'not comparable' with a changed protocol or no reported figure."
)


class Claim(NamedTuple):
    """A measurement beside its source's figure, and the range that it `accepts` as agreement."""

    id: str
    source: str
    """Where the source states it, such as "Table 2"."""
    description: str
    reported: float | None
    """The source's figure. It is data for this comparison, and for nothing else."""
    measured: Estimate | float
    """A plain float if it has no sampling error, or if the source's criterion is on the value itself."""
    accepts: tuple[float, float] | None

    def verdict(self, same_protocol: bool) -> str:
        if not same_protocol or self.accepts is None:
            return "not comparable"
        low, high = self.measured[1:3] if isinstance(self.measured, Estimate) else (self.measured,) * 2
        if self.accepts[0] <= low and high <= self.accepts[1]:
            return "agrees"
        return "disagrees" if high < self.accepts[0] or low > self.accepts[1] else "inconclusive"

    def record(self, same_protocol: bool) -> dict[str, Any]:
        """Its entry in `summary.json`."""
        sampled = self.measured if isinstance(self.measured, Estimate) else None
        return {
            "id": self.id,
            "source": self.source,
            "description": self.description,
            "reported": self.reported,
            "measured": float(sampled.value if sampled else self.measured),  # type: ignore[arg-type]
            "interval": sampled and [sampled.low, sampled.high],
            "accepts": self.accepts,
            "seeds": sampled and sampled.seeds,
            "left_out": sampled.dropped if sampled else 0,
            "verdict": self.verdict(same_protocol),
        }


def estimate(values: Values) -> Estimate:
    """The mean over the seeds that have a value. A claim's record counts the others."""
    return interval(values, drop_failed=True)


def proportion(flags: Values) -> Estimate:
    """The share of seeds whose flag is 1, among those whose flag is not NaN."""
    return binomial(flags, drop_failed=True)


def near(reported: float | None, tolerance: float) -> tuple[float, float] | None:
    return None if reported is None else (round(reported - tolerance, 12), round(reported + tolerance, 12))


def above(bound: float) -> tuple[float, float]:
    return math.nextafter(bound, math.inf), math.inf


def at_least(bound: float) -> tuple[float, float]:
    return bound, math.inf


def at_most(bound: float) -> tuple[float, float]:
    return -math.inf, bound


def like_extreme(reported: float) -> tuple[float, float]:
    """A source's largest error is the extreme of other random draws, so up to twice as much agrees."""
    return at_most(2 * reported)


def claims_table(records: list[dict[str, Any]], *, full: bool = True) -> Table:
    """Without `full`, only the columns that fit a terminal."""

    def accepted(low: float, high: float) -> str:
        if math.isinf(high):
            return f"> {number(round(low, 12))}" if round(low, 12) < low else f"≥ {number(low)}"
        return f"≤ {number(high)}" if math.isinf(low) else span(low, high)

    rows = [
        {
            "claim": each["id"],
            "what": each["description"]
            + (f" ({each['left_out']} seeds left out: failed or undefined)" if each["left_out"] else ""),
            "source": each["source"],
            "reported": number(each["reported"]),
            "measured": number(each["measured"]),
            "95% interval": span(*each["interval"] or (None, None)),
            "accepts": accepted(*each["accepts"]) if each["accepts"] else "",
            "verdict": each["verdict"],
        }
        for each in records
    ]
    columns = ["claim", "what", "source", "reported", "measured", "95% interval", "accepts", "verdict"]
    columns = [name for name in columns if full or name not in ("what", "source", "accepts")]
    return Table("Claims", columns, [[row[name] for name in columns] for row in rows], RULE)

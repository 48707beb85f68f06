"""The results, and how they are printed."""

from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Goal:
    """Bounds on troupe's figure as a multiple of the peer's."""

    must: float
    aim: float

    def admits(self, ratio: float) -> bool:
        return ratio >= self.must if self.aim > self.must else ratio <= self.must

    def describe(self, bound: float) -> str:
        return describe_ratio(bound)


class Closeness(Goal):
    """Bounds on the distance of that multiple from 1."""

    def admits(self, ratio: float) -> bool:
        return abs(ratio - 1) <= self.must

    def describe(self, bound: float) -> str:
        return f"within {bound:.0%}"


@dataclass(frozen=True)
class Row:
    work: str
    peer: str
    unit: str
    ours: list[float]  # By round, as are theirs.
    theirs: list[float]
    goal: Goal | None
    operations: float = 0  # For each item, if the unit is items a second.

    def ratio(self) -> float:
        return median(self.ours) / median(self.theirs)

    def holds(self) -> bool:
        return self.goal is None or self.goal.admits(self.ratio())

    def describe(self, figures: list[float], peak: float) -> str:
        text = f"{describe_number(median(figures))} {self.unit}"
        if min(figures) != max(figures):
            text += f" ({describe_number(min(figures))} to {describe_number(max(figures))})"
        return text + (f", {median(figures) * self.operations / peak:.0%} of peak" if self.operations else "")

    def cells(self, peak: float) -> list[str]:
        by_round = [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]
        spread = f" ({describe_ratio(min(by_round))} to {describe_ratio(max(by_round))})"
        return [
            self.work,
            self.describe(self.ours, peak),
            f"{self.peer}: {self.describe(self.theirs, peak)}",
            describe_ratio(self.ratio()) + (spread if len(by_round) > 1 else ""),
            self.goal.describe(self.goal.must) + ("" if self.holds() else " MISSED") if self.goal else "",
            self.goal.describe(self.goal.aim) if self.goal else "",
        ]


def describe_number(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def describe_ratio(ratio: float) -> str:
    return f"1/{1 / ratio:.0f}" if ratio < 0.1 else f"{ratio:.3g}x"


def print_table(rows: list[Row], peak: float) -> None:
    heading = ["work", "troupe", "peer", "ratio", "must reach", "aim"]
    for cells in [heading, ["---"] * len(heading), *(row.cells(peak) for row in rows)]:
        print(f"| {' | '.join(cells)} |")

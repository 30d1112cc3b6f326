"""The record of a comparison. Its field names are the keys of `--json`."""

from dataclasses import dataclass, field

BASELINE_NAME = "best single"  # the row that gains are measured from, unless `against` names another
REGISTRY_ROW_NAME = "registry"


@dataclass(frozen=True)
class ComparisonRow:
    """One blend. Scores are None without labels, and only `name` and `reason` are set if it does not apply."""

    name: str
    held_out: float | None = None
    in_sample: float | None = None
    gain: float | None = None  # over the record's baseline; positive if this row is better
    interval: tuple[float, float] | None = None
    folds_won: int | None = None
    sources_used: int | None = None
    seconds: float | None = None
    weights: dict[str, dict[str, float]] | None = None  # by segment, then by source
    learned: str = ""
    reason: str | None = None  # why the blend does not apply
    adopt: str = ""  # the registry lines that make this blend
    likeness: dict[str, float] | None = None  # without labels: the rank correlation with each blend
    nearest: tuple[str, float] | None = None  # without labels: the most similar source, and its correlation
    furthest: tuple[str, float] | None = None
    shift: float | None = None  # without labels: the mean absolute difference from the first row


@dataclass(frozen=True)
class Ablation:
    """What one source adds to the held-out score of the registry's blend; None if it cannot be left out."""

    name: str
    gain: float | None  # positive if the source helps
    interval: tuple[float, float] | None
    verdict: str


@dataclass(frozen=True)
class CompareRecord:
    metric: str | None
    higher_is_better: bool | None
    scored_rows: int
    folds: int
    sources: int
    rows: list[ComparisonRow]  # best first
    verdict: str
    adopt: str = ""
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    baseline: str | None = None  # the name of the row that gains are measured from
    ablations: list[Ablation] = field(default_factory=list)  # largest gain first


def describe_baseline(name: str | None) -> str:
    return "the best single source" if name == BASELINE_NAME else str(name)

"""The names of the checks that a user can turn off, and the policy that applies `skip_checks`."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from kensemble._utils.formatting import suggest_choice
from kensemble._utils.notes import note
from kensemble.exceptions import KensembleError


class Check(StrEnum):
    """The names accepted by `skip_checks` and `--skip-check`. Each has a row in docs/checks.md."""

    LABEL_UNITS = "label_units"
    SOURCE_SCALE = "source_scale"
    TEST_SCALE = "test_scale"
    TEST_AGREEMENT = "test_agreement"
    SENTINEL_VALUES = "sentinel_values"
    WORSE_THAN_CHANCE = "worse_than_chance"
    CONSTANT_BLEND = "constant_blend"
    OUTPUT_RANGE = "output_range"
    OUTPUT_FORMAT = "output_format"
    COLUMN_ROLES = "column_roles"
    LABEL_AS_PREDICTION = "label_as_prediction"
    SAMPLE_AS_SOURCE = "sample_as_source"
    ROW_ORDER = "row_order"
    COLUMN_ORDER = "column_order"
    UNFILLED_OOF = "unfilled_oof"
    RANKED_LISTS = "ranked_lists"
    GROUP_LEAK = "group_leak"
    INCOMPLETE_SOURCE = "incomplete_source"
    DUPLICATE_SOURCE_NAME = "duplicate_source_name"
    CROSSED_QUANTILES = "crossed_quantiles"
    LABEL_LEAK = "label_leak"
    FEATURE_LEAK = "feature_leak"
    TEST_FEATURES = "test_features"
    FRACTIONAL_LABELS = "fractional_labels"
    DRAW_COUNT = "draw_count"
    STORED_MODEL = "stored_model"
    LIBRARY_ROWS = "library_rows"


@dataclass(frozen=True)
class CheckPolicy:
    """The checks that are turned off for one command."""

    skipped: frozenset[Check] = frozenset()

    @classmethod
    def from_names(cls, names: Iterable[str]) -> "CheckPolicy":
        """Parse check names; raise `KensembleError` with a suggestion for an unknown one."""
        skipped = set()
        for name in names:
            if name not in tuple(Check):
                raise KensembleError(f"unknown check '{name}'. {suggest_choice(name, map(str, Check))}")
            skipped.add(Check(name))
        return cls(frozenset(skipped))

    def is_enabled(self, check: Check) -> bool:
        """Return whether a failure of `check` stops the command."""
        return check not in self.skipped

    def reject(self, check: Check, message: str) -> None:
        """Raise `KensembleError`, or add a note and return if `check` is skipped.

        `message` names the file, the cause and the fix.
        """
        message = message.rstrip(". ")
        if self.is_enabled(check):
            raise KensembleError(f"{message}. To turn this check off: --skip-check {check}")
        note(f"skipped check {check}: {message}", subject="")

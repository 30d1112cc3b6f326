"""The keys of a registry and the types of their values. Steps and paths are resolved later."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, model_validator


def _convert_to_text(value: Any) -> Any:
    return str(value) if isinstance(value, PurePath | int | float) else value


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _accept_shorthand(key: str) -> BeforeValidator:
    """Return a validator that converts a bare value to `{key: value}`."""
    return BeforeValidator(lambda value: value if isinstance(value, Mapping) else {key: value})


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("needs a number")
    return value


def _convert_to_source_mapping(value: Any) -> Any:
    names = [_convert_to_text(name) for name in (value if isinstance(value, Mapping) else _wrap_in_list(value))]
    if not all(isinstance(name, str) for name in names):
        raise ValueError("needs a list of names, or a mapping such as `a.csv: {weight: 2}` with no dashes")
    duplicates = [name for name, count in Counter(names).items() if count > 1]
    if duplicates:
        raise ValueError(f"lists '{duplicates[0]}' twice; give it a weight instead")
    entries = value.values() if isinstance(value, Mapping) else [None] * len(names)
    return {name: {} if entry is None else entry for name, entry in zip(names, entries)}


def _define_key(
    description: str, default: Any = None, factory: Callable[[], Any] | None = None, **constraints: Any
) -> Any:
    if factory:
        return Field(default_factory=factory, description=description, **constraints)
    return Field(default, description=description, **constraints)


Text = Annotated[str, BeforeValidator(_convert_to_text), Field(min_length=1, pattern=r"^[^\x00]*$")]
Names = Annotated[tuple[Text, ...], BeforeValidator(_wrap_in_list)]
Number = Annotated[float, BeforeValidator(_reject_boolean)]


def _validate_weight(value: Any) -> Any:
    """Validate only the form that `value` has, so that an invalid weight is one error and not one for each form."""
    return _create_weight_adapter(isinstance(value, Mapping)).validate_python(value)


@cache
def _create_weight_adapter(is_by_column: bool) -> TypeAdapter[Any]:
    form: Any = Annotated[dict[Text, Number], Field(min_length=1)] if is_by_column else Number
    return TypeAdapter(form, config=ConfigDict(allow_inf_nan=False))


Weight = Annotated[Number | dict[Text, Number], BeforeValidator(_validate_weight)]
RowRange = tuple[Annotated[int, Field(ge=0)], Annotated[int, Field(ge=0)]]


class ConfigModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class FilesConfig(ConfigModel):
    path: Any = _define_key("A file, a glob or a list of them; {name} stands for the source's name")
    columns: Names = _define_key("The prediction columns: a name, a glob or a list", ())
    draws: Names = _define_key(
        "The columns that are draws of one prediction: a range such as 0..10, a glob or a list", ()
    )
    models: int | None = _define_key("How many fold models share the draws equally", ge=1)


class ReduceConfig(ConfigModel):
    draws: Any = _define_key("The fixed combiner that reduces a model's draws")
    models: Any = _define_key("The fixed combiner that reduces the fold models")


FilesKey = Annotated[FilesConfig, _accept_shorthand("path")]
ReduceKey = Annotated[ReduceConfig, _accept_shorthand("draws")]


EXTERNAL_SOURCE_KEYS = ("notebook", "dataset", "submission", "registry", "run")


class SourceConfig(ConfigModel):
    weight: Weight = _define_key("How much it counts, or a mapping of prediction column to that; 0 leaves it out", 1.0)
    segment: Names = _define_key("The segments that it is used in; by default all", ())
    enabled: bool = _define_key("false leaves it out", True)
    lb: Number | None = _define_key("Its public leaderboard score")
    cost: Number | None = _define_key("Its inference cost, in any unit, for prune --max-cost", ge=0)
    url: Text | None = _define_key("Where it came from")
    note: Text | None = _define_key("A remark for the report")
    test: FilesKey | None = _define_key("Its test files, merged over the template")
    oof: FilesKey | None = _define_key("Its OOF files, merged over the template")
    normalize: Any = _define_key("Its own steps, instead of the registry's")
    reduce: ReduceKey | None = _define_key("How its draws are reduced")
    notebook: Text | None = _define_key("A Kaggle notebook whose output holds its files: owner/name[/versions/N]")
    dataset: Text | None = _define_key("A Kaggle dataset that holds its files: owner/name[/versions/N]")
    submission: int | None = _define_key("The number of one of your past submissions", gt=0, lt=2**63)
    registry: Text | None = _define_key("Another registry, relative to this one, whose blend is the source")
    variant: Text | None = _define_key("With registry: which of its variants")
    run: Text | None = _define_key("The id of a past run: one made in this directory, or one of registry")

    @property
    def links(self) -> list[str]:
        """The keys that make it an external source."""
        return [key for key in EXTERNAL_SOURCE_KEYS if getattr(self, key) is not None]


Sources = Annotated[
    dict[Text, Annotated[SourceConfig, _accept_shorthand("weight")]], BeforeValidator(_convert_to_source_mapping)
]


class SegmentConfig(ConfigModel):
    rows: RowRange | None = _define_key("The first test row and one past the last, in the output's order")
    where: dict[Text, Names] | None = _define_key(
        "Columns of the index (or of the labels' file) and the values they hold"
    )
    oof_rows: RowRange | None = _define_key("With rows: the segment's OOF rows")


class LabelsConfig(ConfigModel):
    columns: Names = _define_key("The label columns: a name, a glob or a list", ...)
    path: Any = _define_key("The file that holds them; by default the OOF files, which must agree")
    positive: Text | None = _define_key("The label whose probability a lone prediction column is")
    weight: Text | None = _define_key("The column of sample weights")
    id: Names = _define_key("The id column or columns of the OOF rows, if they differ from those of the test rows", ())


class CvConfig(ConfigModel):
    folds: int = _define_key("How many folds to make", 5, ge=2, le=1000)
    seed: int = _define_key("The seed for making them", 0, ge=0, lt=2**31)
    repeats: int = _define_key("How many times to make the folds; held-out scores are averaged", 1, ge=1, le=100)
    column: Names = _define_key("The column of given folds, or one-hot columns", ())
    group: Text | None = _define_key("The column of groups that stay whole")
    time: Text | None = _define_key("The column of times; each fold is predicted from earlier rows only")
    path: Any = _define_key("The file that holds these columns; by default the labels' file or the first OOF file")


class OutputConfig(ConfigModel):
    path: Text = _define_key(
        "Where to write, from the working directory: .csv, .csv.gz, .zip or .parquet", "submission.csv"
    )
    transform: Any = _define_key("Fixed steps that change the written file only, after scoring")
    digits: int | None = _define_key("Decimals to write; by default floats round-trip", ge=0, le=17)


class VariantConfig(ConfigModel):
    sources: Sources | None = _define_key("Some of the sources, with any keys that change")
    reduce: ReduceKey | None = _define_key("How draws are reduced")
    normalize: Any = _define_key("Steps applied to each source")
    combine: Any = _define_key("The step that makes one prediction of the sources'")
    postprocess: Any = _define_key("Steps applied to the blend")


class RegistryConfig(VariantConfig):
    sources: Sources = _define_key("Names or globs, or a mapping of them to their keys", ...)
    library: Text | dict[Text, Text] | None = _define_key("A directory of logged models, or several by name prefix")
    root: Text = _define_key("The directory that inputs are relative to, itself relative to the registry", ".")
    id: Names = _define_key("The id column or columns; by default the sample's first", ())
    sample: Any = _define_key("The file that gives the output's header, ids and order")
    index: Any = _define_key("A file with more columns about test rows, joined by id")
    overrides: Any = _define_key("A file of test ids and values that replace the blend's in the output")
    test: FilesKey | None = _define_key("The template for the sources' test files")
    oof: FilesKey | None = _define_key("The template for the sources' out-of-fold files")
    segments: dict[Text, SegmentConfig] = _define_key("Parts of the rows, each blended on its own", factory=dict)
    labels: Annotated[LabelsConfig, _accept_shorthand("columns")] | None = _define_key("The OOF rows' labels")
    cv: Annotated[CvConfig, _accept_shorthand("folds")] = _define_key("The folds for held-out scores", factory=CvConfig)
    metric: Any = _define_key("The step that scores a prediction")
    variants: dict[Text, VariantConfig] = _define_key("Other blends, for compare and build --variant", factory=dict)
    output: Annotated[OutputConfig, _accept_shorthand("path")] = _define_key(
        "The submission file", factory=OutputConfig
    )
    keep_outliers: bool = _define_key("true blends values that are far outside the rest instead of stopping", False)
    skip_checks: Names = _define_key("The names of checks to turn off", ())
    plugins: Names = _define_key("Plugin directories or files, relative to the registry", ())
    competition: Text | None = _define_key("Kaggle's slug for the competition")

    @model_validator(mode="before")
    @classmethod
    def _default_to_all_models(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and data.get("library") is not None and "sources" not in data:
            return {**data, "sources": "*"}
        return data

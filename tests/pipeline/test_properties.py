"""Seeded random files and registries. FUZZ_ROUNDS=100 makes a long run."""

import csv
import gzip
import os
import random

import pytest

from kensemble.exceptions import KensembleError
from kensemble.registry.resolver import resolve_registry

ROUND_COUNT = int(os.environ.get("FUZZ_ROUNDS", 1))
AMBIGUOUS_IDS = [
    "007",
    "7",
    "7.0",
    "NA",
    "nan",
    "null",
    "1e5",
    "100000",
    "-0",
    "0",
    "+1",
    "1.10",
    "1.1",
    str(2**63 + 1),
    "#",
]
ID_CHARACTERS = 'ab1,,"";\t|\n é表\'\\#'


def generate_ids(rng):
    count = rng.choice([1, 2, 7, 40, 300])
    kind = rng.randrange(4)
    if kind == 0:
        first = rng.choice([-5, 0, 10**12])
        return [str(first + number) for number in range(count)]
    if kind == 1:
        return [str(number) for number in rng.sample(range(-500, 500), count)]
    if kind == 2:  # integers at first, so that only a later block shows that they are text
        return [*map(str, range(10, 10 + count)), *rng.sample(AMBIGUOUS_IDS, 5)]
    words = ("".join(rng.choices(ID_CHARACTERS, k=rng.randint(1, 6))).strip() for _ in range(count))
    return list(dict.fromkeys(["x", *filter(None, words)]))


def write_random_csv(rng, name, header, rows):
    order = [0, *rng.sample(range(1, len(header)), len(header) - 1)]
    name += rng.choice([".csv", ".csv", ".csv.gz"])
    encoding = rng.choice(["utf-8", "utf-8-sig"])
    trailing_field = [None] if rng.random() < 0.15 else []
    with (gzip.open if name.endswith("gz") else open)(name, "wt", newline="", encoding=encoding) as file:
        writer = csv.writer(
            file,
            delimiter=rng.choice(",,,;\t"),
            lineterminator=rng.choice(["\n", "\r\n"]),
            quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
        )
        blank_line_share = rng.choice([0, 0, 0.1])
        for row in [header, *rows]:
            writer.writerows(
                [[row[index] for index in order] + trailing_field] + [[]] * (rng.random() < blank_line_share)
            )
    return name


@pytest.mark.parametrize("seed", range(60 * ROUND_COUNT))
def test_blend_is_independent_of_row_order_quoting_and_block_size(workspace, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", str(rng.choice([1, 3, 16, 1000])))
    ids = generate_ids(rng)
    header = ["id", *"tuv"[: rng.randint(1, 3)]]
    sources = [{id: [rng.uniform(-9, 9) for _ in header[1:]] for id in ids} for _ in range(rng.randint(1, 3))]
    names = []
    for number, source in enumerate(sources):
        ordered_count = rng.choice([0, len(ids) // 2, len(ids)])
        order = ids[:ordered_count] + rng.sample(ids[ordered_count:], len(ids) - ordered_count)
        names.append(write_random_csv(rng, f"s{number}", header, [[id, *source[id]] for id in order]))
    sample = write_random_csv(rng, "sample", header, [[id, *[0] * (len(header) - 1)] for id in ids])
    workspace.run_successfully("blend", *names, "--sample", sample)
    assert workspace.read_cells("id") == ids
    for index, column in enumerate(header[1:]):
        means = [sum(source[id][index] for source in sources) / len(sources) for id in ids]
        assert workspace.read_values(column) == (means if len(sources) == 1 else pytest.approx(means, abs=1e-12))


@pytest.mark.parametrize("seed", range(20 * ROUND_COUNT))
def test_missing_or_duplicate_row_is_rejected(workspace, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", str(rng.choice([1, 3, 16, 1000])))
    rows = [[id, 0.5] for id in [*generate_ids(rng), "-999"]]
    valid = write_random_csv(rng, "valid", ["id", "t"], rows)
    if is_removed := rng.random() < 0.5:
        rows.pop(rng.randrange(len(rows)))
    else:
        rows.insert(rng.randint(0, len(rows)), rng.choice(rows))
    message = workspace.run_expecting_error("blend", valid, write_random_csv(rng, "faulty", ["id", "t"], rows))
    assert "faulty" in message and ("missing" if is_removed else "1 duplicate id") in message


def mutate_text(rng, data, fragments):
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(data) + 1)
        other = rng.randrange(len(data) + 1)
        middle = rng.choice([data[:0], rng.choice(fragments), rng.choice(fragments), data[other : other + 20]])
        data = data[:start] + middle + data[start + rng.choice([0, 0, 1, 3, 12]) :]
    return data


def test_mutated_csv_raises_no_unhandled_exception(workspace):
    rng = random.Random(0)
    fragments = [*(bytes([byte]) for byte in b'",;\t\r\n\0\xff #|'), b"\xef\xbb\xbf", b'""', b"nan", b"1e999", b"id"]
    valid = b'id,t,u\n1,0.5,1\n"2",1.5,2\nx y,2,3\n4,1,0\n'
    workspace.write_file("b.csv", valid)
    for _ in range(40 * ROUND_COUNT):
        content = workspace.write_file("a.csv", mutate_text(rng, valid, fragments)).read_bytes()
        for command in ("blend a.csv", "blend b.csv a.csv", "check a.csv --sample b.csv", "check b.csv --sample a.csv"):
            try:
                assert workspace.run(*command.split(), "--json").exit_code in (0, 2)
            except BaseException as error:
                error.add_note(f"{command}: {content!r}")
                raise


REGISTRY = """
id: id
root: .
sample: a.csv
test: {path: "{name}.csv", columns: t, draws: 0..3, models: 1}
oof: "{name}.csv"
labels: {columns: t, path: a.csv}
cv: {folds: 3, group: g}
metric: {use: pearson, per: g}
segments:
  x: {rows: [0, 1], oof_rows: [0, 1]}
  y: {where: {g: [1, 2]}}
sources:
  a: &shared {weight: 0.5, segment: [x, y], lb: 0.8, normalize: rank}
  "b*": {<<: *shared, enabled: true, test: {path: b.csv}}
reduce: {draws: mean, models: gmean}
normalize: [{use: clip, low: 0}, zscore]
combine: {use: stacked, model: xgboost, params: {max_depth: 2}}
postprocess: {use: clip, high: 1}
variants:
  v: {sources: [a], combine: median}
output: {path: out.csv, digits: 3, transform: expm1}
"""
VALUES = ["", "~", "[]", "{}", "[[a]]", "{a: b}", "[{a: b}]", "[~]", "{~: ~}", "-1", "1e999", "9" * 5000, "x" * 300]
VALUES += ["''", "'**'", "'['", "'[z-a]*'", "'~nobody/x'", '"\\0"', '"\\ud800"', '"\\UFFFFFFFF"', "*shared", "/", "."]
VALUES += ["{use: ~}", "{use: [a]}", "'{name}{name}*'", "true", "!!python/object:os.system x", "²", "0..999999"]


def test_mutated_registry_raises_no_unhandled_exception(workspace):
    rng = random.Random(0)
    workspace.write_source("a.csv", [1])
    workspace.write_source("b.csv", [1])
    resolve_registry(workspace.write_file("registry.yaml", REGISTRY))
    fragments = [*VALUES, *":-[]{},&*!|>'\"#%@\\\t\n\r\0\ufeff\x85?", "<<: ", "\n  ", "---\n", "plugins: ", "index: "]
    words = REGISTRY.replace(",", " ,").replace("}\n", " }\n").replace("\n", " \n").split(" ")
    indices = [index for index, word in enumerate(words) if word.strip()]
    rejected_count = 0
    for _ in range(500 * ROUND_COUNT):
        changed = list(words)
        for index in rng.sample(indices, rng.randint(1, 2)):
            is_key = words[index].endswith(":")
            if is_key and words[index][0] == "\n":  # replace the whole value of a top-level key
                end = next(later for later in range(index + 1, len(words)) if words[later][:1] == "\n")
                changed[index + 1 : end] = [rng.choice(VALUES)] + [""] * (end - index - 2)
                break
            changed[index] = rng.choice(VALUES) + (":" if is_key else "")
        text = mutate_text(rng, REGISTRY, fragments) if rng.random() < 0.3 else " ".join(changed)
        try:
            resolve_registry(workspace.write_file("registry.yaml", text.encode()))
        except KensembleError as error:
            assert "registry.yaml" in str(error), text
            rejected_count += 1
        except Exception as error:
            error.add_note(text)
            raise
    assert 0.5 < rejected_count / (500 * ROUND_COUNT) < 1

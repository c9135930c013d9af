"""Lines that hold many scalars."""

import json
import math
import random
import re
import struct
import zlib
from pathlib import Path

import msgspec
import numpy as np
import pytest

from tests.quiet import ROOT
from trackhub import HubLogger, read_run
from trackhub.journal.encoding import encode
from trackhub.journal.reader import chunk_of
from trackhub.journal.records import MAX_STEP, Scalars
from trackhub.journal.rows import Rows

ODD_VALUES = [0.0, -0.0, math.nan, math.inf, -math.inf, 5e-324, 1.7976931348623157e308, 0.1, 2.0**53 + 2]


def random_records(rng):
    keys = ["loss", "é/漢", "a b", 'quote"', *map(str, range(20))]
    return [
        Scalars(
            rng.choice([0.0, 1e11, rng.uniform(0, 2e9)]),
            rng.choice([-MAX_STEP, MAX_STEP, 0, number]),
            {key: rng.choice([*ODD_VALUES, rng.random()]) for key in rng.sample(keys, rng.randint(1, 9))},
            at=rng.choice([None, 0, number]),
            seq=2 * number + 1,
        )
        for number in range(rng.randint(32, 90))
    ]


def bits(records):
    return [
        (one.time, one.step, one.at, one.seq, *one.values, struct.pack(f"{len(one.values)}d", *one.values.values()))
        for one in records
    ]


@pytest.mark.parametrize("seed", range(10))
def test_every_bit_comes_back(seed):
    records = random_records(random.Random(seed))
    (line,) = encode(records).splitlines()
    assert bits(chunk_of([line]).records) == bits(records)


def test_the_docs_reader_reads_a_line():
    sample = re.search(r"```python\n(import base64.*?)```", (ROOT / "docs/run-folder.md").read_text(), re.DOTALL)
    exec(sample[1], names := {})
    records = random_records(random.Random(0))
    found = [
        (key, int(step), repr(float(value))) for key, step, value in names["points_in"](json.loads(encode(records)))
    ]
    assert found == [(key, one.step, repr(value)) for one in records for key, value in one.values.items()]


def test_no_damage_to_a_line_gives_a_wrong_value():
    rng = random.Random(0)
    records = random_records(rng)
    line = encode(records)
    for _ in range(500):
        damaged = bytearray(line)
        damaged[rng.randrange(len(line) - 1)] ^= 1 << rng.randrange(8)
        chunk = chunk_of([bytes(damaged)])
        assert bits(chunk.records) == bits(records) or (chunk.records, chunk.damaged + len(chunk.unknown)) == ([], 1)


@pytest.mark.parametrize("part", ["keys", "columns", "values"])
@pytest.mark.parametrize("content", [b"", b"[[]]", bytes(40), bytes(10**7)], ids=["empty", "no key", "short", "huge"])
def test_a_line_whose_parts_do_not_fit_is_damaged(part, content):
    packed = Rows.of(random_records(random.Random(0))).packed()
    line = msgspec.json.encode(msgspec.structs.replace(packed, **{part: zlib.compress(content)}))
    assert chunk_of([line]).damaged == 1


@pytest.mark.parametrize("keys_per_call", [3000, 1])
def test_a_point_of_3000_float32_keys_takes_at_most_12_bytes_though_each_step_is_written_by_itself(keys_per_call):
    rng = np.random.default_rng(0)
    keys = [f"grad_norm/model.layers.{number // 10}.block_{number % 10}.weight" for number in range(3000)]
    lines = b""
    for step in range(3):
        values = list(zip(keys, rng.random(3000, np.float32).tolist(), strict=True))
        times = 1.8e9 + step + rng.uniform(2e-6, 6e-6, 3000).cumsum()
        calls = range(0, 3000, keys_per_call)
        lines += encode(
            [Scalars(times[at], step, dict(values[at : at + keys_per_call]), seq=2 * at + 1) for at in calls]
        )
    assert len(lines) / 9000 <= 12


def test_a_logger_packs_what_it_is_given():
    with HubLogger(run_dir="run", provenance=False) as logger:
        logger.log_metrics({"wide": np.arange(1000)}, 1)
    assert Path("run/journal/0001.jsonl").stat().st_size < 12 * 1000
    assert read_run("run").scalars["wide/999"].values.tolist() == [999]

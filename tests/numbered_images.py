"""Twelve examples to lay out in any way. Example i is a flat image of the grey 10 * i + 5."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import helpers
from layouts import csv_text, put

ROWS = range(12)
BIRDS = ["kite", "owl", "wren"]
LABELS, USERS = [BIRDS[i % 3] for i in ROWS], [f"u{i % 4}" for i in ROWS]
ALL = {"train": list(ROWS)}
TESTED = {"train": list(range(8)), "test": [8, 9, 10, 11]}
VALIDATED = {"train": list(range(8)), "val": [8, 9, 10, 11]}


def picture(i):
    return helpers.encoded(np.full((4, 4), 10 * i + 5, np.uint8))


def examples(store):
    """The numbers of the examples in each split."""
    return {name: sorted(int(x.mean()) // 10 for x in s.x) for name, s in store.splits.items()}


def labels(store, split="train"):
    """The label or labels of each example, in the order of their numbers."""
    names, stored = np.array(store.labels.names), store.splits[split]
    y = stored.y[np.argsort([x.mean() for x in stored.x])]
    return [names[row > 0].tolist() for row in y] if y.ndim == 2 else names[y].tolist()


def owners(store):
    return store.splits["train"].client.tolist()


def marked(train, held_out):
    return [train] * 8 + [held_out] * 4


def write_table(path, columns):
    put(path, b"")
    rows = list(zip(*columns.values(), strict=True))
    if path.suffix == ".parquet":
        pq.write_table(pa.table(columns), path, row_group_size=5)
    elif path.suffix == ".jsonl":
        path.write_text(
            "".join(json.dumps(dict(zip(columns, r, strict=True))) + "\n" for r in rows)
        )
    else:
        path.write_text(csv_text([list(columns), *rows]).replace(",nan,", ",,"))
    return path


def listing(path, rows=ROWS, column="path", cell="{}.png", file="{}.png", **columns):
    for i in rows:
        put(path.parent / file.format(i), picture(i))
    cells = {column: [cell.format(i) for i in rows]}
    return write_table(path, cells | {k: [v[i] for i in rows] for k, v in columns.items()})


def embedded(path, rows=ROWS, **columns):
    cells = {"image": [picture(i) for i in rows]}
    return write_table(path, cells | {k: [v[i] for i in rows] for k, v in columns.items()})


def in_folders(root, *patterns):
    for pattern in patterns:
        for i in ROWS:
            split = marked("train", "test")[i]
            put(root / pattern.format(i=i, bird=LABELS[i], user=USERS[i], split=split), picture(i))
    return root


def warnings(store):
    return " ".join(store.account["warnings"])

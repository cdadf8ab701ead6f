"""Batches as plain lists, which any two logs can be compared by."""

from oarlock import sparse


def rows_of(batches):
    """For each row: its labels, its dense numbers, and a list of ids for each slot."""
    rows = []
    for batch in batches:
        count = len(batch.labels)
        if batch.offsets is None:
            bags = batch.ids.unsqueeze(2).tolist()
        else:
            ids, bounds = batch.ids.tolist(), [*batch.offsets.flatten().tolist(), len(batch.ids)]
            ids = ids if batch.weights is None else list(zip(ids, batch.weights.tolist(), strict=True))
            flat, width = [ids[bounds[i] : bounds[i + 1]] for i in range(len(bounds) - 1)], batch.offsets.shape[1]
            bags = [flat[row * width : (row + 1) * width] for row in range(count)]
        rows += zip(batch.labels.tolist(), batch.dense.tolist(), bags, strict=True)
    return rows


def read(path, **options):
    return rows_of(sparse.ClickLog(path, **options).batches(3))


def ids(column, *texts):
    return sparse.hash_ids(texts, column).tolist()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path

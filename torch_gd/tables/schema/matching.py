"""Find the columns of a trained encoding in another table."""

from collections import Counter
from collections.abc import Sequence

from torch_gd.errors import DataError
from torch_gd.system.formatting import format_names
from torch_gd.tables.cells import fold_text
from torch_gd.tables.encoding.spec import Encoding
from torch_gd.tables.table import Table


def match_columns(
    table: Table, encoding: Encoding, extra_names: Sequence[str] = ()
) -> tuple[dict[str, int], list[str]]:
    """Return the index in `table` of each of `encoding.sources` and `extra_names`, and notices."""
    names = table.names
    notices = []
    had_header = any(
        name != f"column {number}" for number, name in enumerate(encoding.columns, 1) if name not in encoding.targets
    )
    if table.header is None or not (had_header or set(encoding.sources) <= set(names)):
        names = get_positional_names(len(table.columns), encoding)
        if had_header or table.header:
            notices.append(f"Matched the columns by position, as {format_names(names)}.")
    by_name = {name: index for index, name in enumerate(names)}
    folded_counts = Counter(map(fold_text, names))
    by_folded_name = {fold_text(name): index for index, name in enumerate(names) if folded_counts[fold_text(name)] == 1}
    indices = {
        name: by_name.get(name, by_folded_name.get(fold_text(name), -1)) for name in (*encoding.sources, *extra_names)
    }
    if absent := [name for name, index in indices.items() if index < 0]:
        message = f"The model needs {format_names(absent)}, but the columns are {format_names(names, 40)}."
        hints = list(table.notices)
        if table.header is None and not table.is_text_or_workbook and set(absent) <= set(encoding.targets):
            hints.append("If the targets are in a separate file, pass it with --target FILE.npy.")
        raise DataError(" ".join([message, *hints]))
    suffixed = (f"{names[index]} (2)" for index in indices.values())
    if duplicates := [
        name.removesuffix(" (2)") for name in suffixed if name in by_name and name not in encoding.columns
    ]:
        raise DataError(
            f"Several columns are named {format_names(duplicates)}. Rename those that the model must not use."
        )
    return indices, notices


def get_positional_names(column_count: int, encoding: Encoding) -> list[str]:
    """Return the training table's names for `column_count` unnamed columns."""
    sources = set(encoding.sources)
    layouts = [
        list(encoding.columns),
        [name for name in encoding.columns if name not in encoding.targets],
        [name for name in encoding.columns if name in sources],
    ]
    for names in layouts:
        if len(names) == column_count:
            return names
    raise DataError(
        f"The columns are matched by position, and there are {column_count:,}; expected the training table's "
        f"{len(encoding.columns):,}, with or without the target, or only the model's inputs: "
        f"{format_names(encoding.sources)}."
    )

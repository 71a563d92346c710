"""Each expert's error as a share of its limit. The scale is fixed, so healthy models look alike."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moeq import _core
from moeq._lazy import require_extra

Experts = list[dict[str, Any]]

# Rounding takes up to a third of the limit.
_COLOURS = [(0, "#eef6fb"), (0.35, "#9ecae1"), (0.6, "#fee08b"), (1, "#f46d43")]
_PAST_THE_LIMIT = "#67001f"


def _shares(experts: Experts) -> dict[int, list[float]]:
    rows: dict[int, list[float]] = {}
    for part in experts:
        rows.setdefault(part["layer"], []).append(part["error"] / part["limit"])
    return rows


def as_text(experts: Experts) -> Iterator[str]:
    rows = _shares(experts)
    yield "Layers by experts: a digit is the error in tenths of its limit, and ! is past the limit"
    count = len(experts) // len(rows)
    yield " " * 8 + "".join(f"{first:<10}" for first in range(0, count, 10)).rstrip()
    for layer, shares in rows.items():
        marks = ("!" if share > 1 else str(min(9, int(10 * share))) for share in shares)
        yield f"  {layer:4}  {''.join(marks)}"


def require_drawable(path: Path) -> None:
    """So that the work is not done in vain."""
    with require_extra("--heat-map FILE.png", "plot"):
        import matplotlib  # noqa: F401
    if not path.parent.is_dir() or path.is_dir():
        raise _core.Error(f"{path}: found no place for a file, expected one in an existing folder")


def draw(experts: Experts, path: Path) -> None:
    from matplotlib.colors import LinearSegmentedColormap
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    rows = _shares(experts)
    layers, count = [*rows], len(experts) // len(rows)
    # At least three pixels for each expert, up to a size that viewers open.
    size = min(max(8, 2.5 + count / 30), 60), min(max(3, 1.5 + len(layers) / 7), 40)
    figure = Figure(figsize=size, dpi=120, layout="constrained")
    axes = figure.subplots()
    colours = LinearSegmentedColormap.from_list("errors", _COLOURS)
    image = axes.imshow(
        [*rows.values()],
        cmap=colours.with_extremes(over=_PAST_THE_LIMIT),
        vmin=0,
        vmax=1,
        aspect="auto",
        interpolation="nearest",
    )
    step = -(-len(layers) // 32)
    axes.set_yticks(range(0, len(layers), step), [*map(str, layers[::step])])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    failed = sum(share > 1 for shares in rows.values() for share in shares)
    title = f"{failed or 'None'} of {len(experts)} experts past the limit"
    axes.set(xlabel="Expert", ylabel="Layer", title=title)
    figure.colorbar(image, extend="max", format=PercentFormatter(1), label="Error, of its limit")
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    path.write_bytes(picture.getvalue())

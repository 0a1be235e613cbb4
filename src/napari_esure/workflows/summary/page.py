"""Write the table of a batch as summary.html, one page that needs no other file. Its template lies beside this file."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import jinja2

from napari_esure.io.guard import Output
from napari_esure.noise.model import format_number
from napari_esure.workflows.summary.figures import ChannelFigures
from napari_esure.workflows.summary.flags import is_empty
from napari_esure.workflows.summary.table import BatchSummary, Row
from napari_esure.workflows.summary.thumbnails import THUMBNAIL_SIDE

MIN_SHADE = 0.4  # the factor by which a thumbnail is darkened at most, so that its noise can still be made out


def write_page(output: Output, summary: BatchSummary, read_thumbnail: Callable[[Row], str | None]) -> None:
    """Write the page row by row, so that only the thumbnails of one image are in memory."""
    loader = jinja2.PackageLoader("napari_esure.workflows", "summary")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters["number"] = format_number
    usual_ranges = _find_usual_ranges(summary.rows)

    def choose_shade(channel: ChannelFigures) -> float:
        """Return the factor that brings a thumbnail, which was made with a contrast of its own, to its batch's."""
        usual = usual_ranges.get(channel["kind"])
        return min(max(channel["shown_range"] / usual, MIN_SHADE), 1) if usual else 1

    doubtful = summary.list_doubtful()
    pieces = templates.get_template("summary.html").generate(
        summary=summary,
        title=summary.folder.resolve().name,
        concern_counts=Counter(concern for concerns in doubtful.values() for concern in concerns),
        side=THUMBNAIL_SIDE,
        read_thumbnail=read_thumbnail,
        choose_shade=choose_shade,
    )
    # A file's name may hold bytes that are not text.
    with output.write_atomically() as temporary, temporary.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(pieces)


def _find_usual_ranges(rows: Sequence[Row]) -> dict[str, float]:
    """Return for each kind of channel the median range of values that the thumbnails of a specimen show."""
    ranges = defaultdict(list)
    for row in rows:
        if row.channel is not None and not is_empty(row.channel):
            ranges[row.channel["kind"]].append(row.channel["shown_range"])
    return {kind: statistics.median(values) for kind, values in ranges.items()}

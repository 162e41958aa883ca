"""The result of an evaluation, as JSON, as text and as one self-contained page."""

from dataclasses import asdict, dataclass
from html import escape
from pathlib import Path

lazy from jinja2 import Environment, PackageLoader

from backdrift.evaluation.figures import Figure, ReportPanel
from backdrift.runtime.errors import require
from backdrift.serialization.output import validate_output_path, write_atomically

MAX_NAME_WIDTH = 56
_FLOOR_NOTE = (
    '"Real data" is what other real examples get in the samples\' place, so it is the figure to '
    "aim for."
)


@dataclass(frozen=True, repr=False)
class Report:
    """What `Model.evaluate` returns.

    Attributes:
        memorised: Whether samples copy training examples clearly more than held-out ones do.
            None if the training data was not given.
        notes: Warnings, the most serious first.
        settings: What the figures depend on.
        panels: The page's examples and charts, by heading.
        leaked: Whether a table's samples or model hold rare values or identifiers of the training
            data. None for other kinds of data, and if the training data was not given.
        headings: Those of each figure's value and of its floor.
        baseline_note: Says what the floor is.
    """

    title: str
    figures: dict[str, Figure]
    memorised: bool | None
    notes: list[str]
    settings: dict[str, str | int]
    panels: dict[str, ReportPanel]
    leaked: bool | None = None
    headings: tuple[str, str] = ("samples", "real data")
    baseline_note: str = _FLOOR_NOTE

    def as_dict(self) -> dict[str, object]:
        """Return everything but the title and the panels, as JSON values."""
        return {
            "figures": {name: asdict(figure) for name, figure in self.figures.items()},
            "memorised": self.memorised,
            "leaked": self.leaked,
            "notes": self.notes,
            "settings": self.settings,
        }

    def html(self) -> str:
        """Return the report as one self-contained page."""
        templates = Environment(loader=PackageLoader("backdrift.evaluation", "."), autoescape=True)
        return templates.get_template("report.html").render(vars(self))

    def write(self, path: Path, overwrite: bool, permission_source: Path | None) -> None:
        """Save the page. It may show real examples, so is no more readable than their file."""
        with write_atomically(
            path, overwrite=overwrite, permission_source=permission_source
        ) as temporary_path:
            temporary_path.write_text(self.html(), encoding="utf-8")

    def _repr_html_(self) -> str:
        return f'<iframe srcdoc="{escape(self.html())}" width="100%" height="800"></iframe>'

    def __repr__(self) -> str:
        rows = [("", *self.headings)]
        rows += [(name, *figure.format_cells()) for name, figure in self.figures.items()]
        width = min(max(len(row[0]) for row in rows), MAX_NAME_WIDTH)
        lines = (f"{name:<{width}}  {value:<22}{floor}".rstrip() for name, value, floor in rows)
        return "\n".join([*self.notes, *lines])


def validate_page_path(out: str | Path, overwrite: bool) -> Path:
    """Return the expanded path of a report's page, or refuse it."""
    path = Path(out).expanduser()
    require(path.suffix.lower() in (".html", ".htm"), f"`out={path}` must be an .html file.")
    validate_output_path(path, overwrite)
    return path

"""Assembles a report, and writes it in each format."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from tecajax.assets import ASSETS
from tecajax.reporting import gallery, plots, tables
from tecajax.reporting.formats import (
    Table,
    escape_latex,
    escape_markdown,
    to_csv,
    to_latex,
    to_markdown,
)
from tecajax.reporting.notes import describe_protocol
from tecajax.reporting.plots import Plot
from tecajax.reporting.sections import Section, read_sections
from tecajax.storage.files import claim_output_directory, write_atomically

HTML_FILE = "report.html"
_TEXT_FILES = (HTML_FILE, "report.md", "report.tex")
_OUTPUT_PATTERNS = (*_TEXT_FILES, "table-[0-9]*-*.csv", "figure-[0-9]*-*.png")


class Chapter(NamedTuple):
    """A part of the report. Number 0 is the overview, and each other number is one protocol."""

    number: int
    heading: str
    remarks: Sequence[str]
    tables: Sequence[Table]
    plots: Sequence[Plot]
    galleries: Sequence[gallery.Gallery] = ()


def write_report(result_directories: Sequence[Path], output_directory: Path) -> list[Chapter]:
    """Writes the report on `result_directories`, replacing any report in `output_directory`."""
    sections, notices = read_sections(result_directories)
    table, plot = tables.build_domainbed_table(sections), plots.plot_by_severity(sections)
    chapters = [_build_chapter(number, section) for number, section in enumerate(sections, 1)]
    if notices:
        parts = ([table] if table else [], [plot] if plot else [])
        chapters.insert(0, Chapter(0, "Overview", notices, *parts))

    contents = (render(chapters) for render in (_render_html, _render_markdown, _render_latex))
    texts = dict(zip(_TEXT_FILES, contents, strict=True))
    files: dict[str, bytes] = {}
    for chapter in chapters:
        for table in chapter.tables:
            texts[f"table-{chapter.number}-{table.name}.csv"] = to_csv(table)
        files |= {_get_plot_file_name(chapter, plot): plot.png for plot in chapter.plots}
    files |= {name: text.encode(errors="replace") for name, text in texts.items()}

    claim_output_directory(output_directory, {"task": "report"}, _OUTPUT_PATTERNS)
    for stale_file in [
        path for pattern in _OUTPUT_PATTERNS for path in output_directory.glob(pattern)
    ]:
        stale_file.unlink()
    for name, content in files.items():
        write_atomically(output_directory / name, content)
    return chapters


def _build_chapter(number: int, section: Section) -> Chapter:
    run = section.first_run
    model = "" if section.has_multiple_models("classifier") else f"{run.classifier.name} on "
    return Chapter(
        number,
        f"Protocol {number}. {model}{describe_protocol(run, section.seeds)}",
        tables.list_remarks(section),
        tables.build_tables(section),
        [*plots.plot_over_time(section), *filter(None, [plots.plot_trade_offs(section)])],
        list(gallery.build_galleries(section)),
    )


def _get_plot_file_name(chapter: Chapter, plot: Plot) -> str:
    return f"figure-{chapter.number}-{plot.name}.png"


def _render_html(chapters: Sequence[Chapter]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    template = environment.from_string((ASSETS / "report.html.jinja").read_text(encoding="utf-8"))
    return template.render(chapters=chapters)


def _render_markdown(chapters: Sequence[Chapter]) -> str:
    def render_blocks(chapter: Chapter) -> Iterator[str]:
        yield f"## {escape_markdown(chapter.heading)}"
        yield "\n".join(f"- {escape_markdown(remark)}" for remark in chapter.remarks)
        yield from map(to_markdown, chapter.tables)
        for plot in chapter.plots:
            yield f"![{escape_markdown(plot.caption)}]({_get_plot_file_name(chapter, plot)})"

    return "\n\n".join(block for chapter in chapters for block in render_blocks(chapter)) + "\n"


def _render_latex(chapters: Sequence[Chapter]) -> str:
    blocks = [r"% For \input, in a document with \usepackage{adjustbox,booktabs}."]
    for chapter in chapters:
        blocks.append(rf"\subsection*{{{escape_latex(chapter.heading)}}}")
        blocks += [
            " ".join(map(escape_latex, chapter.remarks)),
            *(to_latex(t, f"tab:tecajax-{chapter.number}-{t.name}") for t in chapter.tables),
        ]
    return "\n\n".join(blocks) + "\n"

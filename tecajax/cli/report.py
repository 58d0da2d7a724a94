"""`tecajax report`."""

import dataclasses
from pathlib import Path
from typing import Annotated

from tecajax.cli.command import Command
from tecajax.evaluation.settings import FlagSpec
from tecajax.reporting.console import print_report


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report(Command):
    """Writes an HTML page, and Markdown, CSV and LaTeX tables, from result directories."""

    directories: Annotated[list[Path], FlagSpec(is_positional=True)]
    """The --output directories of ctta, ptta, domainbed or tttflow."""
    output: Path | None = None
    """The output directory. Default: report, inside the result directory if there is only one."""

    def run_command(self) -> None:
        parent = self.directories[0] if len(self.directories) == 1 else Path()
        print_report(self.directories, self.output or parent / "report")

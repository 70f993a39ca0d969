"""The `robnb` command. Heavy imports wait until a command needs them."""

import ast
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from robnb import __version__
from robnb.book import contents
from robnb.book.contents import UsageError

if TYPE_CHECKING:
    from robnb.book.runner import Job

profile_option = click.option(
    "--profile", type=click.Choice(list(contents.PROFILES)), default="quick", show_default=True
)
jobs_option = click.option(
    "--jobs", type=click.IntRange(1), default=1, help="How many chapters run side by side."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def app() -> None:
    """An executable book on adversarial robustness."""


@app.command("list")
def list_chapters() -> None:
    """List the chapters and the benchmarks, one a line, name first."""
    for chapter in contents.chapters(contents.find_root()):
        print(f"{chapter.name:24} {chapter.title}")


@app.command()
@click.argument("names", nargs=-1, metavar="[CHAPTER or PART]...")
@profile_option
@click.option(
    "-p", "--parameter", nargs=2, multiple=True, metavar="NAME VALUE", help="Change a parameter."
)
@jobs_option
@click.option("--record", is_flag=True, help="Save the results into book/records.")
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), help="Write JUnit XML.")
def run(
    names: Sequence[str],
    profile: str,
    parameter: Sequence[tuple[str, str]],
    jobs: int,
    record: bool,
    junit: Path | None,
) -> None:
    """Execute chapters, by default all, and check their claims.

    The exit status is 1 after an error or a regression, and 2 if the request is refused.
    """
    chosen = contents.select(contents.find_root(writable=True), names)
    from robnb.book.runner import plan

    changes = {name: _value(text) for name, text in parameter}
    _execute(plan(chosen, profile, changes, record), jobs, record, junit)


@app.command()
@profile_option
@jobs_option
def build(profile: str, jobs: int) -> None:
    """Execute what is out of date, then render the book."""
    from robnb.book import site

    root = contents.find_root(writable=True)
    needed = site.jobs(root, profile)
    if stale := [job for job in needed if not job.is_current()]:
        _execute(stale, jobs)
    print("Rendering the book", flush=True)
    try:
        print(f"The book is at {site.render(root, needed)}")
    except site.RenderError as error:
        sys.exit(f"{error}\nThe book was not built, because of the messages above.")


def _execute(
    jobs: Sequence["Job"], workers: int, record: bool = False, junit: Path | None = None
) -> None:
    from robnb.book import report, runner

    print(f"Executing {', '.join(job.chapter.name for job in jobs)}", flush=True)
    outcomes = runner.Runner(workers, record, report.announce).run(jobs)
    report.summarise(outcomes)
    if junit:
        report.write_junit(outcomes, junit)
    if not all(outcome.passed for outcome in outcomes):
        sys.exit(1)


def _value(text: str) -> Any:
    """Read a Python literal, such as 1e5 or [0.25, 0.5]. Anything else is a string."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def main() -> None:
    try:
        app(prog_name="robnb")
    except (UsageError, OSError) as error:
        print(f"robnb: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)

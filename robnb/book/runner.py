"""Execute chapters with papermill, each in a fresh kernel of the interpreter that runs robnb."""

import ast
import hashlib
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import jupytext
import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager

from robnb.book.claims import MIME, STALE, Claim, Result, read_record, write_record
from robnb.book.contents import Chapter
from robnb.core.devices import cores
from robnb.core.errors import UsageError, unknown
from robnb.execution.storage import code_digest, write_text

PATIENCE = 600  # Seconds for a busy kernel to start, or to deliver a finished cell's output.
THRIFTY = {
    "OMP_WAIT_POLICY": "PASSIVE",  # Threads that spin for a busy core can take 3 times as long.
    "MALLOC_TOP_PAD_": str(2**29),  # Or glibc can spend a third of a training on page faults.
}


@dataclass(frozen=True)
class Job:
    """A chapter to execute. A benchmark that does not `measure` only draws its records."""

    chapter: Chapter
    profile: str
    changes: Mapping[str, Any]
    measure: bool = True

    def path(self, folder: str) -> Path:
        kind = self.profile + "-changed" * bool(self.changes) + "-drawn" * (not self.measure)
        return self.chapter.root / "_build" / folder / kind / f"{self.chapter.name}.ipynb"

    def fingerprint(self) -> str:
        """Hash all that the executed notebook depends on."""
        chapter = self.chapter
        files = [chapter.source, chapter.source.with_suffix(".toml")]
        files += filter(Path.exists, map(chapter.record_path, ("quick", "full")))
        versions = [metadata.version(name) for name in ("torch", "numpy", "scipy", "matplotlib")]
        settings = json.dumps([code_digest(), versions, self.changes]).encode()
        return hashlib.sha256(b"\0".join([settings, *map(Path.read_bytes, files)])).hexdigest()

    def is_recorded(self) -> bool:
        """Say whether this profile has a record with today's parameters and claims."""
        record = read_record(self.chapter.record_path(self.profile))
        if record is None or self.chapter.differences(self.profile, record.parameters):
            return False
        measures = {claim.name: claim.measured for claim in record.claims}
        return all(
            name in measures and measure in (None, measures[name])
            for name, measure in _declared(self.chapter).items()
        )

    def is_current(self) -> bool:
        try:
            notebook = json.loads(self.path("executed").read_bytes())
            return notebook["metadata"]["robnb"] == self.fingerprint()
        except (OSError, ValueError, KeyError):
            return False


@dataclass(frozen=True)
class Outcome:
    """How a job went. `error` is empty if the notebook ran to its end."""

    job: Job
    claims: list[Claim]
    error: str
    seconds: float

    @property
    def passed(self) -> bool:
        return not self.error and not any(claim.regressed for claim in self.claims)

    @property
    def notebook(self) -> Path:
        return self.job.path("executed" if self.passed else "failed")


def _declared(chapter: Chapter) -> dict[str, str | None]:
    """Return the name and the measure of each claim, as far as the source spells them out."""
    nodes = ast.parse(chapter.source.read_bytes()).body
    calls = [n.value for n in nodes if isinstance(n, ast.Expr) and isinstance(n.value, ast.Call)]
    found = {}
    for call in calls:
        if ast.unparse(call.func) in ("run.claim", "run.theorem"):
            name, options = call.args[0], {option.arg: option.value for option in call.keywords}
            if isinstance(name, ast.Constant) and "recorded" not in options:
                measure = options.get("measure")
                found[str(name.value)] = (
                    str(measure.value) if isinstance(measure, ast.Constant) else None
                )
    return found


def plan(
    chapters: Sequence[Chapter], profile: str, changes: Mapping[str, Any], record: bool = False
) -> list[Job]:
    """Check a request in full before anything runs. A change goes to the chapters that have it."""
    names = dict.fromkeys(name for chapter in chapters for name in chapter.table)
    for name in changes.keys() - names.keys():
        raise unknown("parameter", name, names)
    jobs = []
    for chapter in chapters:
        own = chapter.parameters(profile)
        new = chapter.parameters(profile, {k: v for k, v in changes.items() if k in own})
        jobs.append(Job(chapter, profile, {k: v for k, v in new.items() if v != own[k]}))
        if record and jobs[-1].changes:
            raise UsageError("a run with changed parameters cannot be recorded")
        if record and profile != "full" and not (chapter.is_benchmark and profile == "quick"):
            raise UsageError("--record needs --profile full; a benchmark can also record quick")
    return jobs


def emitted(notebook: nbformat.NotebookNode, kind: str) -> list[Any]:
    """Return the claims or the results that an executed notebook carries."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    messages = [output.get("data", {}).get(MIME, {}) for output in outputs]
    return [message[kind] for message in messages if kind in message]


class Runner:
    """Runs jobs side by side, and calls `report` as each one ends."""

    def __init__(self, workers: int, record: bool, report: Callable[[Outcome], None]) -> None:
        self.workers, self.record, self.report = workers, record, report
        self.kernels: list[AsyncKernelManager] = []
        self.stopped = False
        for name in "papermill", "traitlets":  # Their errors reach the report by other means.
            logging.getLogger(name).setLevel(logging.CRITICAL)

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        """Run every job, past any failure. Timings run last and alone."""
        self.commit = os.environ.get("ROBNB_COMMIT") or _commit(jobs[0].chapter.root)
        timed = [job for job in jobs if job.chapter.is_benchmark and job.measure]
        return self._batch([job for job in jobs if job not in timed], self.workers) + self._batch(
            timed, 1
        )

    def _batch(self, jobs: list[Job], workers: int) -> list[Outcome]:
        workers = max(min(workers, len(jobs)), 1)
        with ThreadPoolExecutor(workers) as pool:
            try:
                return list(pool.map(lambda job: self._execute(job, workers), jobs))
            except BaseException:
                self.stopped = True
                pool.shutdown(wait=False, cancel_futures=True)
                for kernel in self.kernels:  # They have their own sessions, and miss a Ctrl-C.
                    if process := getattr(kernel.provisioner, "process", None):
                        process.kill()
                raise

    def _execute(self, job: Job, workers: int) -> Outcome:
        start, fingerprint = time.perf_counter(), job.fingerprint()
        notebook, error = self._papermill(job, workers)
        results = emitted(notebook, "result")
        error = error or ("" if results else "the chapter never called run.finish()")
        claims = [Claim(**claim) for claim in emitted(notebook, "claim")]
        if not error and any(claim.verdict == STALE for claim in claims):
            error = "the chapter changed its own parameters"
        outcome = Outcome(job, claims, error, time.perf_counter() - start)
        if self.stopped:
            return outcome
        notebook.metadata["robnb"] = fingerprint
        notebook.metadata.pop("jupytext", None)  # A copy with outputs is paired with nothing.
        write_text(outcome.notebook, nbformat.writes(notebook))
        if outcome.passed:
            job.path("failed").unlink(missing_ok=True)
        if outcome.passed and self.record:
            result = Result.from_json(json.loads(results[-1]))
            date, seconds = (
                str(datetime.now(UTC).date()),
                round(outcome.seconds + result.seconds, 1),
            )
            own = [replace(claim, recorded="", recorded_verdict="") for claim in result.claims]
            result = replace(result, claims=own, commit=self.commit, date=date, seconds=seconds)
            write_record(job.chapter.record_path(job.profile), result)
        self.report(outcome)
        return outcome

    def _papermill(self, job: Job, workers: int) -> tuple[nbformat.NotebookNode, str]:
        parameters: dict[str, Any] = {"profile": job.profile, "changes": dict(job.changes)}
        if job.chapter.is_benchmark:
            parameters["measure"] = job.measure
        environment = {"TQDM_DISABLE": "1", "ROBNB_BOOK": str(job.chapter.root)}
        if workers > 1 and "OMP_NUM_THREADS" not in os.environ:
            environment["OMP_NUM_THREADS"] = str(max(cores() // workers, 1))
        if not job.chapter.is_benchmark:
            environment |= {name: os.environ.get(name, value) for name, value in THRIFTY.items()}
        error = ""
        with tempfile.TemporaryDirectory(prefix="robnb-") as folder:
            path = Path(folder, "chapter.ipynb")
            nbformat.write(nbformat.v4.new_notebook(), path)
            try:
                nbformat.write(jupytext.read(job.chapter.source), path)
                papermill.execute_notebook(
                    path,
                    path,
                    parameters,
                    progress_bar={"desc": job.chapter.name, "leave": False, "disable": None},
                    start_timeout=PATIENCE,
                    iopub_timeout=PATIENCE,
                    request_save_on_cell_execute=False,
                    kernel_manager_class=self._kernel_class(environment, folder),
                )
            except papermill.PapermillExecutionError as failure:
                error = f"cell {failure.exec_count} raised {failure.ename}: {failure.evalue}"
            except OSError:  # A full disk would fail the other chapters too.
                raise
            except Exception as failure:  # A dead kernel, or a source that is not a notebook.
                error = f"{type(failure).__name__}: {failure}"
            return nbformat.read(path, 4), re.sub(r"\x1b\[[\d;]*m", "", error)

    def _kernel_class(self, environment: dict[str, str], folder: str) -> type:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        command.append("--log-level=CRITICAL")  # Or it reports the signal that shuts it down.
        runner = self

        class Kernel(AsyncKernelManager):
            """Ignores whichever `python3` kernel the user has registered."""

            kernel_spec = KernelSpec(argv=command, env=environment, language="python")

            def __init__(self, **options: Any) -> None:
                if os.name == "posix":  # Private sockets, for which two runs cannot race.
                    options |= {"transport": "ipc", "ip": f"{folder}/kernel"}
                super().__init__(**options)
                runner.kernels.append(self)

        return Kernel


def _commit(root: Path) -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(command, cwd=root, text=True, stderr=subprocess.PIPE).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"

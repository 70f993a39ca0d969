"""Execute the real chapters, in a copy of the book."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jupytext
import pytest

from robnb.book import contents

ROOT = Path(__file__).parents[1]
FAULT = """

_sound = np_radius


def np_radius(noise, p_a):
    return 1.02 * _sound(noise, p_a)
"""


@pytest.fixture
def copy(tmp_path):
    for folder in "robnb", "book":
        shutil.copytree(ROOT / folder, tmp_path / "copy" / folder)
    shutil.copy(ROOT / "_toc.yml", tmp_path / "copy")
    return tmp_path / "copy"


def run(copy, arguments):
    command = [sys.executable, "-m", "robnb", "run", "--jobs", "2", *arguments.split()]
    environment = os.environ | {"PYTHONPATH": str(copy), "ROBNB_BOOK": str(copy)}
    return subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("chapter", contents.chapters(ROOT), ids=lambda chapter: chapter.name)
def test_a_chapter_is_paired_and_has_every_profile(chapter):
    notebook = jupytext.read(chapter.source)
    assert notebook.metadata.jupytext.formats == "ipynb,py:percent"
    assert sum("parameters" in cell.metadata.get("tags", []) for cell in notebook.cells) == 1
    for name, row in chapter.table.items():
        assert {"about", "quick"} <= row.keys() <= {"about", *contents.PROFILES}, name


@pytest.mark.chapters
def test_radii_two_percent_too_large_fail_every_smoothing_chapter(copy):
    with (copy / "robnb/smoothing/radius.py").open("a") as file:
        file.write(FAULT)
    done = run(copy, "smoothing -p effort 0.05 -p images 4 -p n 100 -p cap 1000 -p pilot 2")
    assert done.returncode == 1
    for chapter, claim in [
        ("esg", "exact-on-linear"),
        ("dsrs", "reduces-to-np"),
        ("sampling", "threshold-inverts-radius"),
    ]:
        assert f"Regression in smoothing/{chapter}, claim {claim}: expected" in done.stdout


@pytest.mark.chapters
def test_the_full_code_path_at_a_tiny_size(copy, real_data):
    done = run(copy, "--profile tiny")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.chapters
def test_the_benchmarks_at_a_tiny_size(copy):
    done = run(copy, "benchmarks --profile tiny")
    assert done.returncode == 0, done.stdout + done.stderr

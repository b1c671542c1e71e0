"""The manual says what the code has."""

import re
from dataclasses import fields
from pathlib import Path

import mrc_driver
from mrc_cocotb.conform.cases import CASES
from mrc_driver import QpAddress, QpOptions, qp_reference, verbs
from mrc_driver.reference import markdown
from mrc_sim.scenario.reference import json_schema, with_current_tables

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]


def test_the_register_reference_is_current():
    assert (ROOT / "docs/reference/registers.md").read_text() == markdown()


def test_the_page_of_qp_fields_is_current_and_gives_each_a_meaning():
    assert (ROOT / "docs/reference/qp-fields.md").read_text() == qp_reference.markdown()
    for cls in (QpOptions, QpAddress):
        assert list(qp_reference.meanings(cls)) == [field.name for field in fields(cls)]


def test_the_scenario_reference_and_schema_are_current():
    page = (ROOT / "docs/reference/scenarios.md").read_text()
    assert page == with_current_tables(page)
    assert (ROOT / "docs" / "scenario.schema.json").read_text() == json_schema()


def test_the_verbs_page_lists_the_api_and_its_script_runs():
    page = (ROOT / "docs/program/verbs.md").read_text()
    assert [name for name in verbs.__all__ if f"`{name}`" not in page] == []
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})


def test_the_block_pages_name_files_and_tests_that_exist():
    source = "".join(path.read_text() for path in ROOT.glob("*/tests/test_*.py"))
    for block in ("requestor", "responder", "congestion", "host"):
        page = (ROOT / "docs/design" / f"{block}.md").read_text()
        rows = [row.split(" | ") for row in re.findall(r"^\| (`\w+\.py`.*) \|$", page, re.M)]
        assert len(rows) >= 2
        for files, _, *in_model, test in rows:
            assert f"def {test.strip('`')}(" in source
            for file in re.findall(r"\w+\.py", files):
                assert (ROOT / "rtl/mrc_rtl" / block / file).exists()
            # With no column for the model, its files have the RTL's names.
            folder = ROOT / "golden/mrc_golden" / ("" if block == "host" else block)
            for file in re.findall(r"\w+\.py", (in_model or [files])[0]):
                assert (folder / file).exists()


def test_the_public_api_is_listed():
    page = (ROOT / "docs/program/driver.md").read_text()
    assert [name for name in mrc_driver.__all__ if f"`{name}`" not in page] == []


def test_every_test_that_the_conformance_page_names_exists():
    source = "".join(path.read_text() for path in ROOT.glob("*/tests/test_*.py"))
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs/results/conformance.md").read_text())
    assert len(named) > 50
    assert [name for name in named if f"def {name}(" not in source] == []
    in_suite = re.findall(r"`conform:(\w+)`", (ROOT / "docs/results/conformance.md").read_text())
    assert in_suite and set(in_suite) <= CASES.keys()


def test_every_link_leads_to_a_file_and_its_heading():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.+)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, (page.name, file, anchor)


def test_every_source_path_that_a_page_names_exists():
    """A path starts at the top of the repository or, on a page about the RTL, in its package."""
    for page in PAGES:
        for path in re.findall(r"`([\w/]+/\w+\.py)`", page.read_text()):
            assert (ROOT / path).exists() or (ROOT / "rtl/mrc_rtl" / path).exists(), (page, path)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [page.relative_to(ROOT).as_posix() for page in PAGES if page.name != "README.md"]
    assert [page for page in pages if f"]({page})" not in readme] == []

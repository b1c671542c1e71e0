"""The manual says what the code has."""

import re
from pathlib import Path

import mrc_driver
from mrc_driver.reference import markdown

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def test_the_register_reference_is_current():
    assert (ROOT / "docs" / "registers.md").read_text() == markdown()


def test_the_public_api_is_listed():
    page = (ROOT / "docs" / "driver.md").read_text()
    assert [name for name in mrc_driver.__all__ if f"`{name}`" not in page] == []


def test_every_test_that_the_conformance_page_names_exists():
    source = "".join(path.read_text() for path in ROOT.glob("*/tests/test_*.py"))
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs" / "conformance.md").read_text())
    assert len(named) > 50
    assert [name for name in named if f"def {name}(" not in source] == []


def test_every_link_leads_to_a_file():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)

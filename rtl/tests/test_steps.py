"""The engines' steps, and the page that draws them."""

from pathlib import Path

import pytest

from mrc_driver import preset
from mrc_rtl import diagrams
from mrc_rtl.requestor.engine import Engine
from mrc_rtl.requestor.steps import Step

pytestmark = pytest.mark.filterwarnings("ignore::amaranth.hdl.UnusedElaboratable")


def reached(arrows, start):
    found = {start}
    while more := {b for a, b in arrows if a in found} - found:
        found |= more
    return found


def test_the_page_is_up_to_date():
    page = Path(__file__).parents[2] / "docs/reference/steps.md"
    assert page.read_text() == diagrams.markdown()


def test_each_step_of_the_requestor_can_be_reached_and_leads_to_an_end():
    files, arrows = diagrams.machine(Engine(preset("800g")))
    assert set(files) == {"LOAD", *Step} == reached(arrows, "LOAD")
    assert reached([(b, a) for a, b in arrows], "LOAD") == set(files)
    assert (files[Step.PICK_WAIT], files[Step.SACK_END]) == ("ev_selection.py", "sacks.py")

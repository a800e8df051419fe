"""The main browser tests once more, in Firefox."""

import pytest
from playwright.sync_api import expect

from tests.browser import test_charts, test_overview, test_runs, test_shell, test_sweep
from tests.browser.tab import Tab, firefox  # noqa: F401

pytestmark = pytest.mark.long

ON_MADE_UP_LOGS = [
    test_shell.test_one_slider_by_keys_pointer_and_play,
    test_shell.test_the_keyboard_reads_a_chart_and_opens_a_row,
    test_shell.test_the_url_holds_the_state,
    test_shell.test_dark_mode_follows_tensorboard,
    test_runs.test_a_sweep_opens_on_its_table_which_sorts_filters_and_ticks,
    test_overview.test_a_finding_leads_to_its_evidence,
    test_overview.test_the_heat_map_shows_any_statistic_and_opens_a_layer,
    test_charts.test_the_plane_follows_time_as_paths_or_as_a_chain,
    test_charts.test_hovering_a_layer_highlights_it_everywhere,
    test_charts.test_charts_download_as_svg_and_csv_and_names_stay_text,
]


@pytest.fixture(scope="module")
def shared_tab(firefox, served):  # noqa: F811
    tab = Tab(firefox, served[1])
    yield tab
    tab.page.close()


@pytest.mark.parametrize("served", ["rust"], indirect=True)
@pytest.mark.parametrize("test", ON_MADE_UP_LOGS)
def test_in_firefox(test, tab):
    test(tab)


@pytest.mark.parametrize("served", ["rust"], indirect=True)
def test_a_disabled_choice_is_not_painted_over(tab):
    choice = tab.open(runs=["a", "b"]).role("radio", "Overlaid")
    expect(choice).to_be_disabled()
    expect(choice).to_have_css("background-color", "rgba(0, 0, 0, 0)")


def test_a_sweep_in_firefox(firefox, tmp_path):  # noqa: F811
    test_sweep.test_a_sweep_stays_readable_when_narrow_and_when_its_server_stops(firefox, tmp_path)

"""`ls.report`, and the page's parts."""

import html
import json
import math
import re
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest

import tb_layerstats as ls
from tb_layerstats.diagnosis.pictures.charts import Level, Part, Row, Rows
from tb_layerstats.faults import Faults
from tb_layerstats.figures import steps
from tb_layerstats.reporting import images, page, panels, task
from tb_layerstats.reporting.runs import loss_scale
from tb_layerstats.storage import summaries, trace
from tb_layerstats.storage.event_writer import EventWriter
from tb_layerstats.storage.history import History
from tb_layerstats.words import by_name
from tests.diagnosis.synthetic import Run, write_events
from tests.plugin.logs import Log
from tests.reporting.test_command import only


def sweep(root, losses):
    for name, values in losses.items():
        run = only(Run(["x"], len(values)), "logs/loss")
        run.keep_nan = {("logs/loss", i) for i in range(len(values))}
        run.set("", "", **{"logs/loss": values}).write(root / name)
    return ls.report(root)._repr_html_()


def test_a_wrong_path_fails_at_once_with_the_cure(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"does not exist\. Pass the log_dir"):
        ls.report(tmp_path / "typo")
    with pytest.raises(ValueError, match=r"holds no event files\. Pass the log_dir"):
        ls.report(tmp_path)
    with pytest.raises(ValueError, match=r"must end in one of \.html"):
        ls.report(Run().write(tmp_path)).save(tmp_path / "report.docx")


@pytest.mark.parametrize("run", ["<a>", "<a>/train"])
def test_a_report_on_one_run_names_its_folder_but_no_path(tmp_path, run):
    only(Run(["x"], 2), "logs/loss").write(tmp_path / run)
    shown = ls.report(f"{tmp_path}/<a>/")._repr_html_()
    assert f">Run {html.escape(run)}</h2>" in shown and tmp_path.name not in shown


def test_a_loss_that_was_never_finite_gets_no_scale():
    rows = np.zeros(3, trace.ROW)
    rows["step"], rows["loss"] = [1, 2, 3], np.nan
    history = History("", [], trace=trace.Trace([trace.Block(1, rows)]))
    assert not len(steps.true_loss(history, [], ax=images.new_figure().add_subplot()).get_yticks())


def test_a_run_that_is_still_open_is_reported_as_it_is_then(tmp_path):
    writer = EventWriter(str(tmp_path), Faults())
    writer.open_or_explain()
    with pytest.raises(ValueError, match="try again after some more steps"):
        ls.report(tmp_path)
    reports = []
    for record in Run(records=2).records():
        writer.write(record.moment.step, [summaries.record(record)])
        reports.append(ls.report(tmp_path))
    assert "1 measurement." in repr(reports[0]) and "2 measurements" in repr(reports[1])


def test_it_prints_saves_and_leaves_matplotlib_as_it_was(tmp_path):
    run = only(Run(), "grad_snr").set("b", "output", dead_fraction=1)
    pyplot = sys.modules.get("matplotlib.pyplot")
    with matplotlib.rc_context({"font.size": 31}):
        before = dict(dict.items(matplotlib.rcParams)), pyplot and pyplot.get_fignums()
        report = ls.report(run.write(tmp_path / "logs"))
        first, second = report._repr_html_(), report._repr_html_()
        report.save(tmp_path / "new" / "report.html")
        assert (dict(dict.items(matplotlib.rcParams)), pyplot and pyplot.get_fignums()) == before
    assert "1 finding. " in repr(report) and "error: dead_units in b (Dense)" in repr(report)
    assert (tmp_path / "new/report.html").read_text("utf-8").startswith("<!doctype html>")
    ids = [set(re.findall(r' id="([^"]*)', each)) for each in (first, second)]
    assert ids[0] and not ids[0] & ids[1]
    assert set(re.findall(r' href="#([^"]*)', first)) == ids[0]
    assert not re.search("<(script|html|body|iframe|link|meta)", first)


def test_the_checklist_has_titles_reasons_and_hints(tmp_path):
    run = only(Run(), "logs/loss").set("b", "output", dead_fraction=1)
    shown = ls.report(run.write(tmp_path))._repr_html_()
    assert re.search(r'<a href="#[^"]*">Dead units</a>', shown)
    assert re.search(r"Not checked\.</b> The run has no trace\..*\n.*</span> Spike", shown)
    assert 'Overfitting <span class="quiet">(hint)' in shown


def test_a_finding_about_the_task_stands_beside_its_picture(tmp_path):
    run = only(Run(["x"], 12, every=1000), "logs/loss")
    falling = np.linspace(2, 0.1, 12)
    run.set("", "", **{"logs/loss": falling, "logs/val_loss": abs(falling - 1.5) + 1})
    cards = re.findall("<article.*?</article>", ls.report(run.write(tmp_path))._repr_html_(), re.S)
    (card,) = (card for card in cards if "Overfitting" in card)
    assert "Loss against its baseline" in card and "<img" in card


@pytest.mark.parametrize("size", [1e-7, 1, 1e9])
def test_the_onsets_label_hides_no_factor_of_the_axis(size):
    ax = images.new_figure().add_subplot()
    ax.plot([0, 10], [5 * size, 6 * size])
    panels.mark_onset(ax, 0)
    ticks = [float(t.get_text().replace("\N{MINUS SIGN}", "-")) for t in ax.get_yticklabels()]
    assert ticks == pytest.approx(ax.get_yticks(), rel=1e-6)


def test_rows_are_placed_along_their_axis_and_stay_text():
    def marks(chart):
        markup = task.picture(Part("inputs", "", "<b>", "", [chart], []))
        assert "<b>" not in markup
        found = re.findall(r'<i class="(\w+)" style="left:([\d.]+)%(?:;width:([\d.]+)%)?', markup)
        return [(kind, *(float(x) for x in place if x)) for kind, *place in found]

    bars = [Row("<b>", "<b>", 0.25), Row("none", "not recorded")]
    chart = Rows("<b>", bars, levels=[Level("<b>", 0.5)], unit="share", includes=[1])
    assert marks(chart) == [("level", 50), ("bar", 0, 25), ("level", 50)]
    chart = Rows("", [Row("", "", 4, low=0, high=10, std=1)], "range")
    assert marks(chart) == [("range", 0, 100), ("box", 30, 20), ("dot", 40)]
    chart = Rows("", [Row("", "", low=-math.inf, high=0)], "range")
    assert marks(chart) == [("range", 0, 50)]


def test_the_sparklines_of_a_sweep_share_one_scale(tmp_path):
    losses = {"alive": [4, 2, 1], "dead": [4, 4, 4], "nan": [4, np.nan], "wild": [4, 1e9, 1e9]}
    paths = re.findall(r'<svg.*?d="([^"]*)"/>(.*?)</svg>', sweep(tmp_path, losses))
    heights = [[float(y) for y in re.findall(r" ([\d.]+)", path)] for path, _ in paths]
    # From the least loss to three times the usual start, in logarithms, over 24 pixels.
    y = {loss: round(27 - 24 * math.log(loss) / math.log(12), 1) for loss in (1, 2, 4, 12)}
    assert heights == [[y[4], y[2], y[1]], [y[4]] * 3, [y[4]], [y[4], y[12], y[12]]]
    assert ["broken" in rest for _, rest in paths] == [False, False, True, False]


def test_no_single_run_flattens_the_others_sparklines():
    cases = json.loads((Path(__file__).parents[1] / "fixtures/loss_scales.json").read_text())
    for name, case in cases.items():
        losses = [np.array(own, float) for own in case["losses"]]
        assert [*loss_scale(losses)] == case["scale"], name


def test_runs_are_in_numeric_order_and_what_differs_stays_visible(tmp_path):
    names = ["lr=3e-4", "lr=0.001", "lr=0.01", "lr=2", "lr=10"]
    for seed, name in enumerate(names, 1234567):
        run = only(Run(["x"], 2), "logs/loss")
        run.set("", "", **{"logs/val_top1": [0.75, 0.5], "logs/val_ppl": [8, 9]})
        Log(run.write(tmp_path / name)).hparams({"seed": seed})
    table = ls.report(tmp_path)._repr_html_().split("</nav>")[0]
    assert re.findall(r">(lr=[^<]*)<", table) == names
    assert all(text in table for text in ("1,234,567", "1,234,568", "best 0.75", "best 8<"))
    assert sorted(["v1.2.10", "v1.2.9", "b10", "b9"], key=by_name) == [
        *["b9", "b10", "v1.2.9", "v1.2.10"]
    ]


def test_a_large_sweep_inline_has_every_row_but_only_some_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MOST_INLINE_RUNS", 2)
    shown = sweep(tmp_path, {"a": [2, 1], "b": [2, 1], "c": [2, 1], "z": [2, np.nan]})
    assert re.findall(r"<summary>Run (\w)", shown) == ["a", "z"]
    assert shown.count('class="name"') == 4 and "Figures" not in shown


@pytest.mark.parametrize("suffix", [".html", ".svg"])
def test_a_damaged_run_is_never_shown_as_fine(tmp_path, suffix):
    for name in "ab":
        only(Run(["x"]), "dead_fraction").write(tmp_path / name)
    write_events(tmp_path / "a", [b"junk"], name="events.out.tfevents.2")
    report = ls.report(tmp_path)
    assert repr(report).splitlines()[1:] == [
        "a: The log is damaged",
        "b: No findings, partly checked",
    ]
    report.save(tmp_path / f"out{suffix}")
    text = (tmp_path / f"out{suffix}").read_text("utf-8")
    assert "The log is damaged. No findings in what could be read." in text
    assert suffix == ".svg" or '<b class="flaw">The log is damaged</b>' in text

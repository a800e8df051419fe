import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from tb_layerstats.cli import main
from tb_layerstats.diagnosis import Finding
from tb_layerstats.reporting.panels import RunReport, draw_evidence
from tb_layerstats.storage import codec
from tb_layerstats.storage.history import History
from tb_layerstats.storage.record import Moment, Record
from tests.diagnosis.synthetic import AWKWARD_NAMES, Run, write_events
from tests.plugin.logs import Log, write_spike

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def report(logdir, path):
    assert main(["report", str(logdir), "-o", str(path)]) == 0
    return path


def svg_texts(data):
    texts = ElementTree.fromstring(data).iter("{http://www.w3.org/2000/svg}text")
    return ["".join(text.itertext()) for text in texts]


def only(run, *statistics):
    """Fewer statistics make fewer panels, and a quicker test."""
    for key, cells in run.cells.items():
        run.cells[key] = {name: cells[name] for name in statistics if name in cells}
    return run


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    run = Run([*AWKWARD_NAMES, "out"]).set(AWKWARD_NAMES[0], "output", dead_fraction=1)
    run.write(tmp_path / "logs" / "<b>$1$")
    write_events(tmp_path / "logs" / "broken", [b"junk"])
    page = Page(report(tmp_path / "logs", tmp_path / "out.html"))

    assert f"Dead units in {AWKWARD_NAMES[0]}" in page.text and "Run <b>$1$" in page.text
    assert "Skipped 1 damaged record." in page.text
    assert not {"script", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert all(attrs.get("href", "#").startswith("#") for _, attrs in page.tags)
    sources = [attrs["src"].partition(",") for tag, attrs in page.tags if tag == "img"]
    assert [kind for kind, _, _ in sources] == ["data:image/svg+xml;base64"] * 8
    evidence, _, _, plane, *_ = [svg_texts(base64.b64decode(data)) for _, _, data in sources]
    assert {"Dead units (%)", "100%"} <= {text.replace(".0", "") for text in evidence}
    assert {AWKWARD_NAMES[0], "=1+1", "$x_1", "_$\\bad$", "Adaptive(noise=0.1)"} <= set(plane)


def test_a_leap_is_shown_with_the_steps_around_it(tmp_path):
    names = AWKWARD_NAMES[:2]
    write_spike(Log(only(Run(names)).write(tmp_path / "logs")), names, 400, spike=201, nan=390)
    page = Page(report(tmp_path / "logs", tmp_path / "out.html"))
    images = {attrs["alt"]: attrs["src"] for tag, attrs in page.tags if tag == "img"}
    texts = {alt: svg_texts(base64.b64decode(src.split(",")[1])) for alt, src in images.items()}
    assert {"Spike", "NaN or Inf"} <= set(texts["Loss at every step"])
    assert {*names, "Loss", "Rate", "200"} <= set(texts["The steps around step 201"])
    assert "The steps around step 390" in texts


def test_the_table_of_runs_has_verdicts_metrics_and_the_settings_that_differ(tmp_path):
    for name, size in (("a", 8), ("b", 16)):
        run = only(Run(["x"], 3), "logs/loss").set("", "", learning_rate=1 / size)
        run.set("", "", **{"logs/loss": [np.nan, 1 / size, size]})
        run.write(tmp_path / "logs" / name / "train")
        Log(tmp_path / "logs" / name).hparams({"<b>": f"<i>{size}", "same": 1})
    text = report(tmp_path / "logs", tmp_path / "out.html").read_text("utf-8")
    header, _, second = (
        re.sub(r"<t[dh]( [^>]*)?>", "|", row).replace("\n", "")
        for row in text.split("</nav>")[0].split("<tr>")[1:]
    )
    assert header == "|Run|Verdict|Loss|loss|Peak rate|&lt;b&gt;"
    assert "b/train</a></span>|No findings, partly checked|<svg" in second
    assert '|16<br><span class="quiet">best 0.0625</span>|0.0625|&lt;i&gt;16' in second


def test_the_table_holds_the_latest_values(tmp_path):
    run = only(Run(["a", "b"], 3), "dead_fraction")
    run.set("a", "output", dead_fraction=[0.1, 0.25, np.nan])
    run.set("b", "output", dead_fraction=[0.5, np.nan, np.nan])
    text = report(run.write(tmp_path / "logs"), tmp_path / "out.html").read_text("utf-8")
    assert "<tr><td>a<td>output<td>0.25\n" in text and "No findings." in text
    assert "<td>b" not in text  # its value has ceased


@pytest.mark.parametrize("name", ["out.html", "out.svg"])
def test_what_was_not_checked_is_shown_beside_a_finding(name, tmp_path):
    run = only(Run(), "grad_snr").set("b", "output", dead_fraction=1)
    text = report(run.write(tmp_path / "logs"), tmp_path / name).read_text("utf-8")
    assert "Dead units" in text and "The run has no trace." in text
    assert "No findings" not in text


def test_a_pdf_has_a_page_for_each_run_and_no_type_3_font(tmp_path):
    for name in "ab":
        only(Run(), "grad_snr").write(tmp_path / "logs" / name)
    data = report(tmp_path / "logs", tmp_path / "out.pdf").read_bytes()
    assert len(re.findall(rb"/Type /Page\b", data)) == 2
    assert b"/CIDFontType2" in data and b"/Type3" not in data


def test_an_svg_holds_every_run_with_its_findings_as_text(tmp_path):
    only(Run(), "logs/loss").write(tmp_path / "logs" / "$a$")
    only(Run(), "grad_snr", "window").set("b", "output", dead_fraction=1).write(
        tmp_path / "logs" / "b"
    )
    texts = svg_texts(report(tmp_path / "logs", tmp_path / "out.svg").read_bytes())
    assert texts[:2] == ["Run $a$", "4 layers, 10 measurements, 900 steps, 9 epochs"]
    assert {"Loss", "noise floor", "Error: Dead units in b (Dense), since step 0"} <= set(texts)


def test_long_names_leave_room_for_the_charts(tmp_path):
    run = Run([f"{'transformer_block/' * 9}{i}" for i in range(40)], 3)
    only(run, "grad_snr", "grad_norm").write(tmp_path / "logs")
    # Matplotlib would warn of collapsed axes.
    texts = svg_texts(report(tmp_path / "logs", tmp_path / "out.svg").read_bytes())
    assert "transform…ansformer_block/39" in texts


def test_a_png_is_fit_for_print(tmp_path):
    only(Run(), "grad_snr").write(tmp_path / "logs")
    with Image.open(report(tmp_path / "logs", tmp_path / "out.png")) as image:
        assert round(image.info["dpi"][0]) == 300
        assert np.asarray(image.convert("L"))[image.height // 2 :].min() < 100


def test_an_image_refuses_too_many_runs(tmp_path, capsys):
    for index in range(11):
        Run(records=1).write(tmp_path / str(index))
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "out.png")]) == 2
    assert "at most 10 runs, and there are 11" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".html", ".svg"])
def test_a_record_with_no_values_still_gives_its_note(tmp_path, suffix):
    record = Record.build(Moment(0, notes=("Nothing was measured.",)), [], {})
    write_events(tmp_path / "logs", [codec.encode(record)])
    assert "Nothing was measured." in report(tmp_path / "logs", tmp_path / f"o{suffix}").read_text()


def test_evidence_shows_the_cited_tensor_and_not_a_layer_of_the_same_path():
    history = Run(["block", "block/output", "out"]).history()

    def drawn(rule, tensor, statistic):
        ax = Figure().add_subplot()
        draw_evidence(
            history, Finding(rule, "", "block", 0, "error", "", "", tensor, statistic), ax
        )
        return [text.get_text() for text in ax.get_legend().get_texts()]

    assert drawn("dead_units", "output", "dead_fraction") == ["block"]
    assert drawn("vanishing_gradient", "kernel", "grad_norm") == ["block", "out", "threshold"]


def test_a_finding_without_a_curve_gets_no_picture(tmp_path):
    run = only(Run(["a", "out"]), "weight_nonfinite")
    for layer in ("a", "out"):
        run.set(layer, "kernel", slice(1, None), weight_nonfinite=64)
    page = Page(report(run.write(tmp_path / "logs"), tmp_path / "out.html"))
    assert "NaN or infinite values" in page.text and "values in the model" not in page.text
    assert "img" not in {tag for tag, _ in page.tags}


def test_panels_follow_what_was_recorded():
    def titles(*statistics):
        return [panel.title for panel in RunReport(only(Run(), *statistics).history()).panels]

    assert titles("weight_norm") == ["Weights"]
    assert titles("info_xt") == ["Information about the input"]
    assert titles("info_xt", "info_ty", "logs/loss") == ["Loss", "Information plane"]
    assert RunReport(History("empty", [])).panels == []

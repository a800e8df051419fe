"""Models that are really trained. `python -m benchmarks.diagnosis` has many more."""

import numpy as np
import pytest

import tb_layerstats as ls

SICK = [
    pytest.param("small_init", marks=pytest.mark.long),
    pytest.param("adam_too_fast", marks=pytest.mark.long),
    pytest.param("stop_gradient", marks=pytest.mark.long),
    "log_of_zero",
    pytest.param("nan_in_data", marks=pytest.mark.long),
]
HEALTHY = [pytest.param("decay_to_zero", marks=pytest.mark.long), "few_steps"]


@pytest.mark.filterwarnings("ignore:tb_layerstats")
@pytest.mark.parametrize("name", [*SICK, *HEALTHY])
def test_the_fault_is_named_once_at_its_layer(name, tmp_path):
    from benchmarks.diagnosis import healthy, sick  # These import Keras.

    case = (sick.CASES | healthy.CASES)[name]
    case.run(tmp_path, seed=1)
    findings = ls.diagnose(tmp_path)
    assert case.accepts(findings), findings
    assert all(finding.run == "train" for finding in findings)


@pytest.mark.filterwarnings("ignore:tb_layerstats")
def test_each_callback_hears_of_a_fault_that_is_printed_once(tmp_path, capsys):
    import keras

    x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    model.compile("adam", "sparse_categorical_crossentropy")
    for epoch in range(2):
        heard = []
        callback = ls.LayerStats(tmp_path, on_finding=heard.append, write_graph=False)
        epochs = {"initial_epoch": epoch, "epochs": epoch + 1}
        model.fit(x, x[:, :3].argmax(1), verbose=0, callbacks=[callback], **epochs)
        assert [finding.rule for finding in heard] == ["output_mismatch"]
    assert capsys.readouterr().out.count("output_mismatch") == 1


@pytest.mark.parametrize("ignores_input", [False, True])
def test_batches_of_several_lengths_get_a_verdict(ignores_input, tmp_path):
    torch = pytest.importorskip("torch")
    nn, random = torch.nn, torch.Generator().manual_seed(0)
    batches = [torch.randint(5, (16, length), generator=random) for length in (5, 9, 7, 12)]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 5))
    if ignores_input:
        nn.init.ones_(model[0].weight).requires_grad_(False)
    criterion, optimizer = nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters(), 0.01)
    with ls.watch(model, tmp_path, loss=criterion) as recorder:
        for _ in range(6):
            for tokens in batches:
                optimizer.zero_grad()
                criterion(model(tokens).flatten(0, 1), tokens.flatten()).backward()
                optimizer.step()
            recorder.end_epoch()
    severities = {entry.rule: entry.severity for entry in ls.diagnose(tmp_path, hints=True)}
    assert severities.get("collapsed") == ("error" if ignores_input else None)
    assert "attention_collapse" not in severities


def test_an_inspection_with_a_finding_says_what_was_not_checked():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    torch.nn.init.constant_(model[0].bias, -50)
    text = str(ls.inspect(model, torch.linspace(-1, 1, 256).reshape(64, 4)))
    assert "error: dead_units" in text and "not checked:\n  bad_targets" in text

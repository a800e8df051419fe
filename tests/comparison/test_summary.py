import math

import numpy as np
import pytest

from tb_layerstats.comparison import summary
from tb_layerstats.comparison.goals import goal_of
from tb_layerstats.storage import hparams
from tb_layerstats.storage.history import History
from tb_layerstats.storage.trace import Block, Trace
from tests.diagnosis.synthetic import Run
from tests.plugin.logs import make_rows


def test_the_best_value_goes_by_the_metrics_name_and_a_final_nan_is_not_hidden():
    values = [np.nan, 3, 1, 2]
    names = ("val_accuracy", "val_mae", "beta", "learning_rate")
    run = Run(records=4).set("", "", **{f"logs/{name}": values for name in names})
    run.set("", "", **{"logs/loss": [np.nan, 3, 1, np.nan]}).keep_nan.add(("logs/loss", 3))
    np.testing.assert_equal(
        summary.metrics_of(run.history()),
        {
            "loss": (math.nan, 1, "min"),
            "val_accuracy": (2, 3, "max"),
            "val_mae": (2, 1, "min"),
            "beta": (2, math.nan, ""),
        },
    )


def test_the_trace_gives_the_recent_loss_its_outline_and_the_peak_rate():
    rows = make_rows(1260)
    rows["learning_rate"][7] = 0.3
    history = History("a", Run().records(), trace=Trace([Block(1, rows)]))
    losses = rows["loss"].tolist()
    means = [np.mean(losses[end - 100 : end]) for end in range(160, 1261, 100)]
    assert summary.metrics_of(history)["recent loss"][:2] == pytest.approx((means[-1], min(means)))
    steps, outline = summary.loss_outline(history)
    assert steps.tolist() == list(range(21, 1261, 21))
    assert outline == pytest.approx([np.mean(losses[step - 21 : step]) for step in steps])
    assert summary.settings_of(history) == {
        "learning_rate": 0.3,
        "batch_size": 32,
        "parameters": 288,
    }


def test_hparams_belong_to_the_run_in_below_or_above_their_folder():
    folders = ["own", "keras", "torch/123.4", "twice/1", "twice/2"]
    logged = {folder: {"in": folder} for folder in folders}
    runs = {"own", "own/inner", "keras/train", "torch", "twice", "bare"}
    found = {run: values["in"] for run, values in hparams.assign(logged, runs).items()}
    assert found == {"own": "own", "keras/train": "keras", "torch": "torch/123.4"}
    assert hparams.decode(b"\xff junk") == {}


GOALS = {
    "min": "loss val_ppl eval/perplexity val_top1_error err_top5 dice_loss loss_dice Loss/train "
    "valLoss val_rmse mean_absolute_error sparse_categorical_crossentropy eval_wer weight_mae "
    "val_bpb false_negatives train_loss_step",
    "max": "val_top1 top5 Top1/val val_acc1 sparse_top_k_categorical_accuracy val_mean_io_u mIoU "
    "mAP@0.5 eval_rougeL val_f1_macro auc_1 val_psnr charts/episodic_return eval_exact_match",
    "": "beta entropy loss_scale reward_std top1_margin previous_value feature_map_size "
    "grad_acc_steps neg_mean_squared_error error_type_accuracy accuracy_drop approx_kl",
}


def test_a_metric_has_a_goal_only_where_its_name_leaves_no_doubt():
    expected = {name: goal for goal, names in GOALS.items() for name in names.split()}
    assert {name: goal_of(name) for name in expected} == expected


def test_settings_that_differ_never_read_alike():
    assert summary.setting_texts([1234567.0, 1234568.0, ""]) == ["1,234,567", "1,234,568", ""]
    assert summary.setting_texts([0.00010001, 0.0001, 0.0001]) == ["0.00010001", "0.0001", "0.0001"]
    assert summary.setting_texts([float(np.float32(0.001)), 0.01]) == ["0.001", "0.01"]

"""Models whose frozen weights are quantised or offloaded, and which train something else."""

import math
import warnings

import pytest
import torch
from torch import nn

import tb_layerstats as ls
from tb_layerstats.storage.record import FROM_PROBE, FROM_TRAINING
from tests.backends.torch import loops
from tests.backends.torch.loops import STEPS, batches, seeded
from tests.support import Table, quiet

WIDTH = 64


def base():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()).requires_grad_(False)


def with_head(body):
    return nn.Sequential(body, nn.Linear(WIDTH, 3))


def with_lora(body):
    peft = pytest.importorskip("peft")
    model = with_head(body)
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = True
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0.0"]))


def by_torchao(config):
    def make():
        ao = pytest.importorskip("torchao.quantization")
        ao.quantize_(model := base(), getattr(ao, config)())
        return model

    return make


def by_bitsandbytes(kind, **options):
    def make():
        layer = getattr(pytest.importorskip("bitsandbytes").nn, kind)(WIDTH, WIDTH, **options)
        return nn.Sequential(layer.to("cpu"), nn.Tanh()).requires_grad_(False)

    return make


class Coded(nn.Module):
    """It keeps codes and a scale in buffers, as the layers of GPTQ, AWQ and float8 models do."""

    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("qweight", torch.randint(-8, 8, (WIDTH, WIDTH)).to(dtype))
        self.register_buffer("scales", torch.full((WIDTH,), 0.03))

    def forward(self, x):
        return x @ self.qweight.float() * self.scales


def by_torch_ao():
    return torch.ao.quantization.quantize_dynamic(base(), {nn.Linear})


QUANTISED = {
    "torchao, int8": by_torchao("Int8WeightOnlyConfig"),
    "torchao, float8": by_torchao("Float8WeightOnlyConfig"),
    "4 bits as bytes": by_bitsandbytes("Linear4bit"),
    "4 bits as bfloat16": by_bitsandbytes("Linear4bit", quant_storage=torch.bfloat16),
    "LLM.int8": by_bitsandbytes("Linear8bitLt", has_fp16_weights=False),
    "integer buffers": lambda: nn.Sequential(Coded(torch.int32), nn.Tanh()),
    "float8 buffers": lambda: nn.Sequential(Coded(torch.float8_e4m3fn), nn.Tanh()),
    "torch.ao": by_torch_ao,
}


def trained(make, log_dir, **options):
    """Checks that watching changes nothing. Returns the model and its last record's moment."""

    def run(watch):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The libraries announce what they will remove.
            model = make()
        learning = [each for each in model.parameters() if each.requires_grad]
        recorder = watch(model, log_dir, schedule=ls.schedule.steps(STEPS), **options)
        loops.train(model, torch.optim.SGD(learning, 0.1), nn.CrossEntropyLoss(), data)
        recorder.close()
        return model, learning, loops.random_states()

    data = batches((WIDTH,))
    with quiet():
        _, *expected = seeded(lambda: run(loops.Unwatched))
        model, *found = seeded(lambda: run(ls.watch))
    for one, other in zip(found[0], expected[0], strict=True):
        assert torch.equal(one.dequantize(), other.dequantize())
    assert found[1] == expected[1]
    norm = math.hypot(*(each.grad.dequantize().norm().item() for each in found[0]))
    assert Table(log_dir)[STEPS, "", "", "grad_global_norm"] == pytest.approx(norm, rel=1e-4)
    assert "nonfinite" not in [finding.rule for finding in ls.diagnose(log_dir)]
    return model, loops.records(log_dir)[-1].moment


@pytest.mark.parametrize("name", QUANTISED)
def test_codes_are_not_read_as_weights(name, tmp_path):
    model, moment = trained(lambda: with_head(QUANTISED[name]()), tmp_path)
    table = Table(tmp_path)
    assert {t for layer, t in table.tensors("weight_norm") if layer != "1"} <= {"bias", "scales"}
    assert any("weights that are quantised, in 0/0" in note for note in moment.notes)
    outputs = torch.cat([model[0](x) for x, _ in batches((WIDTH,))])
    for step in 0, STEPS:
        loops.assert_moments(table, step, "0/1", loops.flat(outputs), rel=0.02)


@pytest.mark.long
@pytest.mark.parametrize("name", ["4 bits as bfloat16", "LLM.int8", "torchao, int8"])
def test_qlora(name, tmp_path):
    _, moment = trained(lambda: with_lora(QUANTISED[name]()), tmp_path, check_numerics=True)
    adapters = [f"base_model/model/0/0/lora_{part}/default" for part in "AB"]
    assert Table(tmp_path).layers("grad_snr") == adapters
    assert set(adapters) <= set(Table(tmp_path).layers("activation_std"))
    assert moment.activation_source == FROM_PROBE


@pytest.mark.parametrize(
    "name", ["int8_mixed_precision_training", "int8_weight_only_quantized_training"]
)
def test_a_wrapper_that_trains_has_the_statistics_of_its_values(name, tmp_path):
    training = pytest.importorskip("torchao.prototype.quantized_training")

    def make():
        from torchao.quantization import quantize_

        quantize_(body := base().requires_grad_(), getattr(training, name)())
        return with_head(body)

    model, _ = trained(make, tmp_path)
    weight = nn.functional.linear(torch.eye(WIDTH), model[0][0].weight)
    found = Table(tmp_path)[STEPS, "0/0", "weight", "weight_norm"]
    assert found == pytest.approx(weight.norm().item(), rel=0.01)


def test_the_ranges_of_quantisation_aware_training_are_no_infinite_weights(tmp_path):
    def make():
        model = with_head(base())
        model[1].qconfig = torch.ao.quantization.get_default_qat_qconfig()
        return torch.ao.quantization.prepare_qat(model)

    assert trained(make, tmp_path)[1].activation_source == FROM_PROBE


@pytest.mark.parametrize("to", ["cpu", "disk"])
@pytest.mark.parametrize("gives_data", [False, True])
def test_an_offloaded_model_is_listened_to(to, gives_data, tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def make():
        if to == "cpu":
            return with_head(accelerate.cpu_offload(base(), "cpu"))
        places = {"0": "disk", "1": "cpu"}
        return accelerate.dispatch_model(
            with_head(base()), places, "cpu", offload_dir=tmp_path / "disk"
        )

    inputs = [x for x, _ in batches((WIDTH,))]
    model, moment = trained(make, tmp_path / "logs", data=inputs if gives_data else None)
    table = Table(tmp_path / "logs")
    for step, x in (0, inputs[0]), (STEPS, inputs[-1]):
        loops.assert_moments(table, step, "0/1", loops.flat(model[0](x)))
    assert table.layers("weight_norm") == ["1"]
    assert moment.activation_source == FROM_TRAINING
    assert "its weights are offloaded" in moment.notes[0]
    assert "weights that are not in memory, in 0/0 (Linear)." in moment.notes[1]


def test_inspect_says_what_it_leaves_out():
    result = ls.inspect(with_head(QUANTISED["torchao, int8"]()), batches((WIDTH,))[0])
    assert "0/1/output/activation_std" in result.metrics
    assert "are quantised" in str(result)

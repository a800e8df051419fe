"""Pieces of advice that several rules give. A piece is empty if the run already does that."""

from tb_layerstats.diagnosis.evidence import recipe
from tb_layerstats.diagnosis.evidence.run import RunView

USUAL_STEP = 0.001
USUAL_UPDATE = f"about {USUAL_STEP} is usual"


def either(*choices: str) -> str:
    """One sentence of the choices that are not empty."""
    text = ", or ".join(filter(None, choices))
    return text and f"{text[0].upper()}{text[1:]}."


def clip(run: RunView) -> str:
    how = run.words(
        keras="the optimizer's global_clipnorm",
        torch="nn.utils.clip_grad_norm_",
        transformers="max_grad_norm= in TrainingArguments",
        lightning="gradient_clip_val= in the Trainer",
    )
    return "" if recipe.clips(run) else f"clip gradients with {how}"


def warm_up(run: RunView) -> str:
    """It follows a choice that names the learning rate."""
    how = run.words(
        keras="the warmup_steps= of CosineDecay",
        torch="a scheduler such as LinearLR",
        transformers="warmup_steps=",
    )
    return "" if recipe.warms_up(run) else f"warm it up with {how}"


def scale_the_inputs(run: RunView) -> str:
    return "" if recipe.scales_inputs(run) else "scale the model's inputs to about unit variance"


def normalize_first(run: RunView) -> str:
    """It is empty also for a model that is no transformer, or has been trained as it is."""
    if not (run.attention and run.from_scratch) or recipe.normalizes_first(run):
        return ""
    return "normalize before each block" + run.words(keras="", torch=", as norm_first=True does")


def mask_the_padding(run: RunView) -> str:
    return run.words(
        keras="Pass mask_zero=True to the Embedding.",
        torch="Use pack_padded_sequence, and padding_idx=0.",
    )


def resume(run: RunView, step: int) -> str:
    how = run.words(
        keras="",
        torch="",
        transformers=", with resume_from_checkpoint= in train()",
        lightning=", with ckpt_path= in trainer.fit()",
    )
    return f"Resume from a checkpoint of before step {step:,}{how}."


def keep_the_scale(run: RunView) -> str:
    example = run.words(keras="he_normal for relu", torch="nn.init.kaiming_normal_ for nn.ReLU")
    return f"use an initializer that keeps the signal's scale ({example})"

"""Pieces of advice that several rules give."""

from tb_layerstats.diagnosis.evidence.run import RunView

SCALE_THE_INPUTS = "Scale the model's inputs to about unit variance, or use a smaller initializer."
USUAL_UPDATE = "about 0.001 is usual"


def clipping(run: RunView) -> str:
    return run.words(keras="the optimizer's global_clipnorm", torch="nn.utils.clip_grad_norm_")


def keep_the_scale(run: RunView) -> str:
    example = run.words(keras="he_normal for relu", torch="nn.init.kaiming_normal_ for nn.ReLU")
    return f"Use an initializer that keeps the signal's scale ({example})"

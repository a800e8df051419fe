"""The views, by name. Each is made as `view(scene, argument)`, and may raise `Unfit`."""

from collections.abc import Callable

from tb_layerstats.replay.scene import Scene
from tb_layerstats.replay.views import curves, histograms, violins
from tb_layerstats.replay.views.base import View
from tb_layerstats.replay.views.boundary import Boundary
from tb_layerstats.replay.views.features import Features

BY_NAME: dict[str, Callable[[Scene, str], View]] = {
    "boundary": Boundary,
    "features": Features,
    "probabilities": histograms.Probabilities,
    "example_losses": histograms.ExampleLosses,
    "loss": curves.Loss,
    "metric": curves.Metric,
    "weights": violins.Weights,
    "preactivations": violins.Preactivations,
    "activations": violins.Activations,
    "gradients": violins.Gradients,
}

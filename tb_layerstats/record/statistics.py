"""The names of the built-in statistics. docs/statistics.md defines each."""

BUILT_IN = frozenset(
    """
    weight_norm weight_mean weight_std weight_nonfinite average_norm zero_rows unit_spread
    update_ratio grad_mean_norm grad_std_norm grad_snr grad_norm grad_abs_mean grad_std
    grad_nonfinite first_nonfinite_step activation_mean activation_std activation_nonfinite
    dead_fraction saturated_fraction training_mean info_xt info_ty info_xt_at_ceiling
    info_ty_at_ceiling average_precision val_average_precision grad_global_norm window probe_size
    label_entropy learning_rate noise_scale
    """.split()  # noqa: SIM905
)


def is_built_in(name: str) -> bool:
    return name in BUILT_IN or name.startswith("logs/")

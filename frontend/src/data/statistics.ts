/** How to name, explain and scale each statistic. One that is not listed goes by its own name. */

import { computed } from "@preact/signals";
import { format } from "d3-format";
import { formatNumber } from "../format";
import { runs } from "./runs";

export interface Statistic {
  label: string;
  group: string;
  about: string;
  unit?: string;
  /** Left out where only the values can tell. */
  scale?: "log" | "linear";
  /** The largest value of a block matters, not the typical one. */
  worst?: boolean;
  /** It describes the model, not a layer. */
  whole?: boolean;
}

type Entry = [label: string, about: string, options?: Partial<Statistic>];

const log = { scale: "log" } as const;
const linear = { scale: "linear" } as const;
const bits = { ...linear, unit: "bits" };
const fraction = { ...linear, unit: "%", worst: true };
const count = { ...linear, unit: "count", worst: true };
const whole = { whole: true };

// biome-ignore format: one statistic a line
const GROUPS: Record<string, Record<string, Entry>> = {
  Gradients: {
    grad_norm: ["Gradient norm", "L2 norm of the last gradient before each measurement.", log],
    grad_snr: ["Gradient SNR", "Norm of the gradient’s mean over that of its standard deviation, across batches.", log],
    grad_mean_norm: ["Gradient mean norm", "L2 norm of the gradient’s mean across batches.", log],
    grad_std_norm: ["Gradient std norm", "L2 norm of the gradient’s standard deviation across batches.", log],
    grad_abs_mean: ["Mean |gradient|", "Mean absolute value of the last gradient’s elements.", log],
    grad_std: ["Gradient element std", "Standard deviation of the last gradient’s elements.", log],
    grad_nonfinite: ["Non-finite gradients", "Gradient elements that are NaN or infinite.", count],
    first_nonfinite_step: ["First non-finite step", "The step at which a gradient first became NaN or infinite.", linear],
  },
  Weights: {
    weight_norm: ["Weight norm", "L2 norm of the variable."],
    update_ratio: ["Update ratio", "Size of one update, relative to the size of the variable.", log],
    weight_mean: ["Weight mean", "Mean of the variable’s elements.", linear],
    weight_std: ["Weight std", "Standard deviation of the variable’s elements."],
    average_norm: ["Average norm", "Mean L2 norm along the variable’s last axis."],
    unit_spread: ["Unit spread", "How much the units’ weights differ: 0 when all are identical.", linear],
    zero_rows: ["Zero rows", "Slices along the first axis in which every entry is zero.", count],
    weight_nonfinite: ["Non-finite weights", "Weights that are NaN or infinite.", count],
  },
  Activations: {
    activation_std: ["Activation std", "Standard deviation of the output on the probe examples."],
    activation_mean: ["Activation mean", "Mean of the output on the probe examples.", linear],
    dead_fraction: ["Dead units", "Units that are zero on every probe example.", fraction],
    saturated_fraction: ["Saturated values", "Outputs within 1% of either end of the activation’s range.", fraction],
    training_mean: ["Training mean", "Mean of what flowed through the layer in training.", linear],
    average_precision: ["Average precision", "Area under the precision-recall curve on the probe examples.", linear],
    val_average_precision: ["Validation average precision", "Area under the precision-recall curve on the validation data.", linear],
    activation_nonfinite: ["Non-finite activations", "Outputs that are NaN or infinite.", count],
  },
  Information: {
    info_xt: ["I(X;T)", "How much the layer’s output tells about which example went in.", bits],
    info_ty: ["I(T;Y)", "How much the layer’s output tells about the label.", bits],
  },
  Model: {
    grad_global_norm: ["Global gradient norm", "L2 norm of all gradients together.", { ...log, ...whole }],
    noise_scale: ["Noise scale", "The batch size at which gradient noise and signal are equal.", { ...log, ...whole, unit: "examples" }],
    learning_rate: ["Learning rate", "The optimizer’s learning rate.", whole],
    window: ["Gradient window", "The steps that gradient statistics cover.", { ...linear, ...whole, unit: "steps" }],
    probe_size: ["Probe size", "The examples that activation statistics cover.", { ...linear, ...whole, unit: "examples" }],
    label_entropy: ["Label entropy", "H(Y) of the probe examples.", { ...bits, ...whole }],
  },
};

const KNOWN = new Map<string, Statistic>(
  Object.entries(GROUPS).flatMap(([group, entries]) =>
    Object.entries(entries).map(([name, [label, about, options]]) => [
      name,
      { group, label, about, ...options },
    ]),
  ),
);

export function describe(name: string): Statistic {
  if (name.startsWith("logs/")) {
    return {
      label: name.slice(5),
      group: "Training logs",
      about: "As training reported it.",
      whole: true,
    };
  }
  return KNOWN.get(name) ?? { label: name, group: "Your own", about: "A statistic of your own." };
}

const AXIS_LETTERS = 44;

/** Names the statistics on an axis if they fit, with their unit if they share one. */
export function axisLabel(...names: string[]): string {
  const all = names.map(describe);
  const labels = all.map(({ label }) => label).join(", ");
  const label = all.length === 1 || labels.length <= AXIS_LETTERS ? labels : "Value";
  const { unit } = all[0];
  return unit && all.every((each) => each.unit === unit) ? `${label} (${unit})` : label;
}

export function formatValue(name: string, value: number): string {
  const percent = describe(name).unit === "%" && Number.isFinite(value);
  return percent ? format(".3~p")(value) : formatNumber(value);
}

/** Those of the chosen runs, the known ones first. */
export const statistics = computed(() => {
  const present = new Set(runs.value.flatMap((run) => run.info.statistics));
  const ordered = new Set([...KNOWN.keys(), ...present]);
  return [...ordered].filter((name) => present.has(name) && !name.endsWith("_at_ceiling"));
});

export const layerStatistics = computed(() =>
  statistics.value.filter((name) => !describe(name).whole),
);

/** Whether positive values from `low` to `high` read better on a log scale. */
export function wantsLog(name: string, low: number, high: number): boolean {
  const { scale } = describe(name);
  return high > 0 && (scale ? scale === "log" : low > 0 && high > 50 * low);
}

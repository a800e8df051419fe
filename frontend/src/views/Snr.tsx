/** The gradient's signal and noise in each layer, and what they say about the batch size. */

import { Card } from "../chart/Card";
import { lineChart } from "../chart/lineChart";
import { type Guide, type Line, linesOf, tablesOf } from "../chart/lines";
import { runGroups } from "../chart/overTime";
import { toArray } from "../data/run";
import { runNotes, runs } from "../data/runs";
import { listed } from "../format";
import { bound, Check } from "../shell/controls";
import { state } from "../state";
import { DIAMOND, dash, shape, theme } from "../theme";

const NO_FLOOR = "The floor is 0 where a window is a whole epoch: its mean is the full gradient.";
const NO_RATIO =
  "A gap is a window of one step, or a gradient that hardly varies or is not finite.";

/** The first measurement comes before any gradient. */
const hasGaps = ({ values }: Line) => values.subarray(1).some(Number.isNaN);

export function Snr() {
  const panels = runGroups.value.length;
  const relative = state.relative.value;
  const replayed = runs.value.filter((run) => run.info.fixed_weights).map((run) => run.name);
  return (
    <>
      {replayed.length > 0 && (
        <p class="footnote">
          The gradients of {listed(replayed)} come from batches at fixed weights, not from training.
        </p>
      )}
      <div class={panels === 1 ? "pair" : "stack"}>
        <Card
          title="Signal-to-noise ratio"
          hint="High while batches agree on a direction (drift), near the floor once they do not (diffusion), and below it when steps undo each other."
          needs={tablesOf("grad_snr")}
          chart={ratio}
          height={260}
        />

        <Card
          title="Mean and deviation"
          hint="The signal and the noise behind that ratio: the norms of the gradient’s mean and of its standard deviation across batches."
          controls={<Check label="÷ weight norm" {...bound(state.relative)} />}
          needs={tablesOf("grad_mean_norm", "grad_std_norm", ...(relative ? ["weight_norm"] : []))}
          chart={norms}
          height={260}
        />
        <Card
          title="Noise scale"
          hint="While it is above the batch size, a larger batch would need nearly proportionally fewer steps; below it, larger batches gain little."
          needs={tablesOf("noise_scale")}
          chart={noiseScale}
          height={panels === 1 ? 150 : 200}
        />
      </div>
    </>
  );
}

function noGradients(statistic: string): string {
  if (runs.value.some((run) => run.has(statistic)))
    return "No selected layer has gradients. Tick layers with trainable weights in the sidebar.";
  return [
    "No gradient statistics. They need at least two training steps with finite gradients before a measurement.",
    ...runNotes(),
  ].join(" ");
}

function ratio() {
  const about = (line: Line) => (item: { layer: string; tensor: string }) =>
    item.layer === line.tensor.layer && item.tensor === line.tensor.name;
  const lines = linesOf("grad_snr").map((line) => {
    const change = line.run.info.diffusion.find(about(line));
    return { ...line, marked: change && line.run.steps.indexOf(change.step) };
  });
  if (!lines.length) return noGradients("grad_snr");
  // A variable that is updated less often has a floor of its own.
  const floors = new Map(
    lines.map((line) => [
      line.run.info.noise_floor.find(about(line)) ?? line.run.info.noise_floor[0],
      line.run,
    ]),
  );
  const guides: Guide[] = [...floors].map(([{ values }, run]) => ({
    run,
    label: "Noise floor",
    values: toArray(values),
    shaded: true,
  }));
  const mark = {
    label: "Drift ends, diffusion begins",
    color: theme.value.muted,
    shape: shape(DIAMOND),
    hollow: true,
  };
  return lineChart({
    lines,
    guides,
    label: "‖mean‖ / ‖std‖",
    scale: "log",
    key: lines.some((line) => line.marked !== undefined) ? [mark] : [],
    notes: [
      ...(guides.some(({ values }) => values.includes(0)) ? [NO_FLOOR] : []),
      ...(lines.some(hasGaps) ? [NO_RATIO] : []),
    ],
  });
}

function perWeight(line: Line): Line {
  const weights = line.run
    .curves("weight_norm", line.tensor.layer)
    .find(({ tensor }) => tensor === line.tensor);
  const values = line.values.map((value, i) => value / (weights?.values[i] || NaN));
  return { ...line, values, statistic: `${line.statistic} / weight_norm` };
}

function norms() {
  const lines = [
    ...linesOf("grad_mean_norm"),
    ...linesOf("grad_std_norm").map((line) => ({ ...line, dash: dash(1) })),
  ];
  if (!lines.length) return noGradients("grad_mean_norm");
  const relative = state.relative.value;
  return lineChart({
    lines: relative ? lines.map(perWeight) : lines,
    label: relative ? "L2 norm / weight norm" : "L2 norm",
    scale: "log",
    key: ["Mean", "Standard deviation"].map((label, i) => ({
      label,
      color: theme.value.muted,
      dash: dash(i),
    })),
  });
}

function noiseScale() {
  const lines = linesOf("noise_scale", []);
  const gaps =
    "It has no value where the mean gradient is too weak to tell from noise; a longer gradient_window= helps.";
  if (!lines.length) return `No noise scale was recorded. ${gaps}`;
  return lineChart({
    lines,
    label: "Examples",
    guides: runs.value.map((run) => ({
      run,
      label: `Batch size ${run.info.batch_sizes.findLast(Boolean)}`,
      values: toArray(run.info.batch_sizes),
    })),
    key: [
      ...(runs.value.length === 1
        ? [{ label: "Noise scale", color: lines[0].color, dash: "" }]
        : []),
      { label: "Batch size", color: theme.value.muted, dash: "3 3" },
    ],
    notes: lines.some(hasGaps) ? [gaps] : [],
  });
}

/** The two charts of the Steps view. They share their axis of steps. */

import * as Plot from "@observablehq/plot";
import { bisectCenter, max, range } from "d3-array";
import { type Axis, cartesian, extent, isSize, timeAxis, valueAxis } from "../chart/axes";
import type { Chart } from "../chart/Card";
import { TimeCursor, timeZoomed, zoomTime } from "../chart/overTime";
import type { PanelSpec } from "../chart/Panel";
import { raster } from "../chart/raster";
import { stripHeight, stripPlot } from "../chart/strips";
import type { Mark, Routes, Trace, Traced } from "../data/api";
import { clickHint, folding, rows, toggleBlock } from "../data/blocks";
import { type Run, toArray } from "../data/run";
import { runColor } from "../data/runs";
import { openLayer } from "../data/selection";
import { moveCursorNear } from "../data/time";
import { askedSteps, calmSteps, normsByLayer, overUsual } from "../data/trace";
import { formatCount, formatNumber, plural, textWidth } from "../format";
import { runLabel } from "../shell/Name";
import { type Range, state } from "../state";
import { theme } from "../theme";

const LABELS: [Traced, string][] = [
  ["loss", "Loss"],
  ["grad_global_norm", "Gradient norm"],
  ["learning_rate", "Learning rate"],
];
const NOT_FINITE = "NaN or Inf";
const NOT_KEPT = "The layers’ norms are kept only around a leap.";
const LEAST_RISE = 10;
const HEADER = ["run", "step", "layer", "statistic", "value"];

/** Each step is a column, so the axis has half a step to spare at either end. */
function stepAxis([first, last]: Range, label = "Step"): Axis {
  const { scale, ticks } = timeAxis([first, last]);
  return {
    label,
    scale: { ...scale, domain: [first - 0.5, last + 0.5] },
    ticks,
    format: formatCount,
  };
}

/** Both charts leave this much room at the left, so that their steps line up. */
function margin(run: Run): number {
  const longest = run.info.layers.reduce((a, { name }) => (name.length > a.length ? name : a), "");
  return Math.max(76, Math.min(200, 16 + textWidth(longest)));
}

const zoom = (steps?: Range) => zoomTime(steps?.map(Math.round) as Range | undefined);

export function traceChart(run: Run, steps: Range, marks: Mark[]): Chart | string {
  const trace = run.trace(askedSteps()).data.value as Trace;
  const shown = LABELS.map(([name, label]) => ({
    name,
    label,
    values: toArray(trace.values[name]),
    broken: new Set(trace.nonfinite[name]),
  })).filter(({ values, broken }) => broken.size || values.some(Number.isFinite));
  if (!shown.length) return "The run has no steps in this range.";
  const { accent, error } = theme.value;
  const color = runColor(run.name);
  const indices = range(trace.steps.length);
  const at = (i: number) => trace.steps[i];

  const panels = shown.map(({ label, values, broken }, position): PanelSpec => {
    const [low, high] = extent([values]);
    const y = valueAxis(label, [low, high], low > 0 && high > 30 * low);
    const isLast = position === shown.length - 1;
    const x = stepAxis(steps, isLast ? "Step" : "");
    const isAlone = (i: number) =>
      Number.isNaN(values[i - 1] ?? NaN) && Number.isNaN(values[i + 1] ?? NaN);
    return {
      height: isLast ? 124 : 104,
      plot: (size) => ({
        ...cartesian(
          size,
          x,
          y,
          [
            Plot.ruleX(marks, { x: "step", stroke: accent, strokeDasharray: "3 3" }),
            Plot.line(indices, { x: at, y: (i) => values[i], stroke: color, strokeWidth: 1.25 }),
            Plot.dot(indices.filter(isAlone), { x: at, y: (i) => values[i], fill: color, r: 1.5 }),
            Plot.dot([...broken], {
              x: Number,
              frameAnchor: "top",
              symbol: "times",
              stroke: error,
            }),
          ],
          margin(run),
        ),
        ...(!isLast && { marginBottom: 18 }),
      }),
      overlay: (frame) => <TimeCursor frame={frame} runs={[run]} />,
      probe: (frame, px) => {
        const i = bisectCenter(trace.steps, frame.invertX(px));
        const place = `batch ${formatCount(trace.batches[i])} of epoch ${formatCount(trace.epochs[i] + 1)}`;
        return {
          dot: Number.isFinite(values[i])
            ? { x: frame.x(at(i)), y: frame.y(values[i]), color }
            : undefined,
          activate: () => moveCursorNear(at(i)),
          tip: {
            title: `Step ${formatCount(at(i))} · ${place}`,
            rows: shown.map((each) => ({
              label: each.label,
              value: each.broken.has(at(i)) ? NOT_FINITE : formatNumber(each.values[i]),
              strong: each.label === label,
            })),
          },
        };
      },
      xs: () => trace.steps,
      zoom,
    };
  });
  return {
    panels,
    stacked: true,
    legend: [
      { label: runLabel(run.name), color, dash: "" },
      ...(marks.length ? [{ label: "Onset", color: accent, dash: "3 3" }] : []),
      ...(shown.some(({ broken }) => broken.size)
        ? [{ label: NOT_FINITE, color: error, shape: "M-3-3L3 3M3-3L-3 3", hollow: true }]
        : []),
    ],
    notes:
      trace.count > indices.length
        ? [
            `${plural(trace.count, "step")}, thinned to the least and greatest of each stretch. Zoom in to see all.`,
          ]
        : [],
    zoomed: timeZoomed.value,
    table: () => [
      HEADER,
      ...trace.steps.flatMap((step, i) =>
        shown
          .filter(({ values, broken }) => Number.isFinite(values[i]) || broken.has(step))
          .map(({ name, values }) => [run.name, step, "", name, values[i]]),
      ),
    ],
  };
}

/** The norms in view, and those that say what is usual, which may lie outside it. */
function normsOf(run: Run) {
  const shown = run.layerNorms(askedSteps());
  const isRelative = state.norms.value === "relative";
  const before = isRelative && shown.data.value && calmSteps(run.info.marks, shown.data.value);
  return { shown, before, calm: before ? run.layerNorms(before, "usual") : undefined };
}

export function normsNeeded(run: Run) {
  const { shown, calm } = normsOf(run);
  return calm ? [shown, calm] : [shown];
}

export function layerChart(run: Run, steps: Range): Chart | string {
  const { shown, before, calm } = normsOf(run);
  const answer = shown.data.value as Routes["layer_norms"];
  if (!answer.count) return "No leap lies in these steps, so the layers’ norms were not kept.";
  const absolute = normsByLayer(answer);
  const usual = calm?.data.value;
  const isRelative = !!usual?.count;
  const norms = isRelative ? overUsual(absolute, normsByLayer(usual)) : absolute;
  const strips = rows.value.flatMap((row) => {
    const names = row.layers
      .flatMap((layer) => layer.names.get(run) ?? [])
      .filter((name) => norms.has(name));
    if (!names.length) return [];
    const values = Float64Array.from(
      answer.steps,
      (_, i) => max(names, (name) => norms.get(name)?.[i]) ?? NaN,
    );
    return { ...row, names, values, name: row.block ? `${row.label} ▸` : names[0] };
  });
  if (!strips.length) return "No layer that passes the filter has a gradient.";

  const { heat, zero, grid, muted } = theme.value;
  const arrays = strips.map(({ values }) => values);
  const ends = extent(arrays, isSize);
  // Relative colours are for rises. Neither noise nor a fall may use up the ramp.
  const [low, high] = isRelative ? [1, Math.max(LEAST_RISE, ends[1])] : ends;
  const share = (value: number) => Math.max(0, Math.log(value / low) / (Math.log(high / low) || 1));
  // A column ends after its step, also where the next kept step is far away.
  const columns = answer.steps.flatMap((step, i) => [
    { time: step - 0.5, i },
    ...(answer.steps[i + 1] === step + 1 ? [] : [{ time: step + 0.5, i: -1 }]),
  ]);
  const image = raster(
    Float64Array.from(columns, ({ time }) => time),
    steps[1] + 1,
    arrays.map((values) => Float64Array.from(columns, ({ i }) => values[i] ?? NaN)),
    { ramp: heat, share, zero, broken: muted },
  );
  const x = stepAxis(steps);
  const has = (value: number) => arrays.some((values) => values.includes(value));
  const hasGaps = answer.count <= steps[1] - steps[0];
  const text = (value = NaN) => (value === Infinity ? NOT_FINITE : formatNumber(value));
  const label = `Gradient norm${isRelative ? " ÷ usual" : ""} (log scale)`;
  return {
    height: stripHeight(strips.length, folding.value),
    panels: [
      {
        plot: (size) => stripPlot(size, strips, () => ({ x, image }), margin(run)),
        // The cursor stands before its column, so as not to hide it.
        overlay: (frame) => (
          <TimeCursor frame={{ ...frame, x: (step) => frame.x(step - 0.5) }} runs={[run]} onColor />
        ),
        probe: (frame, px, py) => {
          const strip = strips[Math.min(strips.length - 1, Math.floor(frame.invertY(py)))];
          const { block, layers, names, values } = strip;
          const step = Math.max(steps[0], Math.round(frame.invertX(px)));
          const i = answer.steps.indexOf(step);
          const name = names.find((each) => norms.get(each)?.[i] === values[i]) ?? strip.name;
          return {
            layers,
            activate: () => (block ? toggleBlock(block) : openLayer(layers[0])),
            tip: {
              title: `Step ${formatCount(step)}`,
              rows: [
                { label: name, value: text(absolute.get(name)?.[i]), strong: true },
                ...(isRelative ? [{ label: "÷ usual", value: text(values[i]) }] : []),
              ],
              footer: i < 0 ? NOT_KEPT : clickHint(strip),
            },
          };
        },
        xs: () => answer.steps,
        rows: strips.length,
        zoom,
      },
    ],
    legend: [
      ...(low <= high
        ? [{ label, ramp: heat, from: isRelative ? "≤ 1" : text(low), to: text(high) }]
        : []),
      ...(has(0) ? [{ label: "Zero", color: zero, area: 1 }] : []),
      ...(has(Infinity) ? [{ label: NOT_FINITE, color: muted, area: 1 }] : []),
      ...(has(NaN) || answer.steps.length <= steps[1] - steps[0]
        ? [{ label: "No value", color: grid, area: 1 }]
        : []),
    ],
    notes: [
      ...(isRelative && before
        ? [
            `Usual is a layer’s median over steps ${before.map(formatCount).join(" to ")}, before the leap.`,
          ]
        : []),
      ...(!isRelative && state.norms.value === "relative"
        ? ["No step before the leap was kept, so nothing is usual, and these norms are absolute."]
        : []),
      ...(strips.some(({ block }) => block) ? ["A block shows its greatest value."] : []),
      ...(hasGaps ? [NOT_KEPT] : []),
      ...(answer.count > answer.steps.length
        ? [
            `Only the first ${answer.steps.length} of ${plural(answer.count, "kept step")} are shown. Zoom in to see the others.`,
          ]
        : []),
    ],
    zoomed: timeZoomed.value,
    table: () => [
      HEADER,
      ...strips
        .flatMap(({ names }) => names)
        .flatMap((name) =>
          [...(absolute.get(name) ?? [])]
            .map((value, i) => [run.name, answer.steps[i], name, "grad_norm", value])
            .filter((row) => !Number.isNaN(row[4])),
        ),
    ],
  };
}

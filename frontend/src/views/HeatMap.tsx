/** Any statistic, with a row for each layer and time from left to right. */

import * as Plot from "@observablehq/plot";
import { computed } from "@preact/signals";
import { range } from "d3-array";
import { extent, isPositive, MARGIN, type Size, timeAxis, xAxisMark } from "../chart/axes";
import { Card, type Chart } from "../chart/Card";
import { tablesOf } from "../chart/lines";
import { headingOf, TimeCursor, timeZoomed, zoomTime } from "../chart/overTime";
import type { Frame, Hit } from "../chart/Panel";
import { raster } from "../chart/raster";
import { type Row, rows, rowValues, toggleBlock } from "../data/blocks";
import { mainCurve } from "../data/layers";
import type { Run } from "../data/run";
import { runs } from "../data/runs";
import { filtered, hovered, openLayer } from "../data/selection";
import { describe, formatValue, layerStatistics, wantsLog } from "../data/statistics";
import { describeMoment, indexNear, moveCursorNear, timesOf } from "../data/time";
import { plural, shortened, textWidth } from "../format";
import { bound, Select, StatisticOptions } from "../shell/controls";
import { state } from "../state";
import { theme } from "../theme";

const ROW_PIXELS = 28;
const LABEL_PIXELS = 14;
const TALLEST = 440;

export const heatStatistic = computed(() => {
  const known = layerStatistics.value;
  return (
    [state.heat.value, "grad_norm", "weight_norm"].find((name) => known.includes(name)) ??
    known[0] ??
    ""
  );
});

export function HeatMap() {
  const name = heatStatistic.value;
  return (
    <Card
      title="Layers over time"
      hint={`${describe(name).about} Layers run from the input at the top to the output. Click a row to open it.`}
      controls={
        <Select label="Heat map statistic" {...bound(state.heat)} value={name}>
          <StatisticOptions names={layerStatistics.value} />
        </Select>
      }
      needs={tablesOf(name)}
      chart={() => heatMap(name)}
    />
  );
}

interface Strip extends Row {
  values: Map<Run, Float64Array | undefined>;
}

/** Maps values onto a colour ramp; one that diverges from zero if there are both signs. */
function colorScale(name: string, arrays: Float64Array[]) {
  let [low, high] = extent(arrays);
  const signed = low < 0 && high > 0;
  const log = low >= 0 && wantsLog(name, low, high);
  const zeros = log && low === 0;
  if (log) [low] = extent(arrays, isPositive);
  if (signed) [low, high] = [Math.min(low, -high), Math.max(-low, high)];
  if (describe(name).unit === "%") [low, high] = [0, 1];
  if (low === 0 && high === 0) high = 1;
  const lift = log ? Math.log : Number;
  return {
    ramp: signed ? theme.value.signed : theme.value.heat,
    share: (value: number) =>
      Math.max(0, (lift(value) - lift(low)) / (lift(high) - lift(low) || 1)),
    label: `${describe(name).label}${describe(name).unit === "bits" ? " (bits)" : ""}${log ? " (log scale)" : ""}`,
    from: `${zeros ? "≤ " : ""}${formatValue(name, low)}`,
    to: formatValue(name, high),
  };
}

function heatMap(name: string): Chart | string {
  const strips: Strip[] = rows.value
    .map((row) => ({
      ...row,
      values: new Map(runs.value.map((run) => [run, rowValues(run, row, name)])),
    }))
    .filter(({ values }) => [...values.values()].some(Boolean));
  if (!strips.length) return "No layer that passes the filter has this statistic.";
  const colors = colorScale(
    name,
    strips.flatMap(({ values }) => [...values.values()].filter((v) => v !== undefined)),
  );
  const x = timeAxis();

  const plot = (run: Run, { width, height }: Size): Plot.PlotOptions => {
    const stride = Math.ceil(
      (LABEL_PIXELS * strips.length) / (height - MARGIN.top - MARGIN.bottom),
    );
    const labelled = range(0, strips.length, stride);
    const room = Math.min(200, width / 3);
    const label = (i: number) =>
      shortened(
        strips[i].block ? `${strips[i].label} ▸` : (strips[i].layers[0].names.get(run) ?? ""),
        room,
      );
    const left = 12 + Math.max(...labelled.map((i) => textWidth(label(i))));
    return {
      marginLeft: left,
      x: { ...x.scale, axis: null },
      y: { type: "linear", domain: [strips.length, 0], axis: null },
      marks: [
        raster(
          timesOf(run),
          strips.map(({ values }) => values.get(run)),
          colors,
        ),
        xAxisMark(x, width - left),
        Plot.axisY(
          labelled.map((i) => i + 0.5),
          { tickFormat: (y) => label(Math.floor(y)), tickSize: 0, tickPadding: 8, label: null },
        ),
      ],
    };
  };

  const probe = (run: Run, frame: Frame, px: number, py: number): Hit | undefined => {
    const strip = strips[Math.min(strips.length - 1, Math.floor(frame.invertY(py)))];
    const index = indexNear(run, frame.x, px);
    if (!strip || index < 0) return undefined;
    const { block, layers } = strip;
    const tensor = mainCurve(run, layers[0], name)?.tensor;
    const label = block
      ? `${strip.label} (${describe(name).worst ? "largest" : "median"} of ${plural(layers.length, "layer")})`
      : tensor
        ? `${tensor.layer}/${tensor.name}`
        : strip.label;
    const value = strip.values.get(run)?.[index] ?? NaN;
    return {
      layers,
      tip: {
        title: describeMoment(run, index),
        rows: [{ label, value: formatValue(name, value), strong: true }],
        footer: block ? "Click to unfold" : "Click to open the layer",
      },
      activate: () => {
        if (block) return toggleBlock(block);
        moveCursorNear(timesOf(run)[index]);
        openLayer(layers[0]);
      },
    };
  };

  return {
    height:
      MARGIN.top + MARGIN.bottom + Math.min(TALLEST, Math.max(84, ROW_PIXELS * strips.length)),
    panels: runs.value.map((run) => ({
      run: headingOf([run]),
      plot: (size) => plot(run, size),
      overlay: (frame) => (
        <>
          <Outline strips={strips} frame={frame} />
          <TimeCursor frame={frame} onColor />
        </>
      ),
      probe: (frame, px, py) => probe(run, frame, px, py),
      zoom: zoomTime,
    })),
    legend: [colors, { label: "No value", color: theme.value.grid, area: 1 }],
    zoomed: timeZoomed.value,
    table: () => [
      ["run", "step", "epoch", "layer", "tensor", "statistic", "value"],
      ...runs.value.flatMap((run) =>
        filtered.value
          .flatMap((layer) => mainCurve(run, layer, name) ?? [])
          .flatMap(({ tensor, values }) =>
            run.info.steps
              .map((step, i) => [
                run.name,
                step,
                run.info.epochs[i],
                tensor.layer,
                tensor.name,
                name,
                values[i],
              ])
              .filter((_, i) => Number.isFinite(values[i])),
          ),
      ),
    ],
  };
}

function Outline({ strips, frame }: { strips: Strip[]; frame: Frame }) {
  const lit = ({ layers }: Strip) => layers.some((layer) => hovered.value.includes(layer));
  const [first, last] = [strips.findIndex(lit), strips.findLastIndex(lit)];
  if (first < 0) return null;
  const top = frame.y(first);
  return (
    <rect
      class="outline"
      x={frame.left}
      width={frame.right - frame.left}
      y={top}
      height={frame.y(last + 1) - top}
      fill="none"
      stroke={theme.value.text}
      stroke-width="1.5"
    />
  );
}

/** Any statistic, with a row for each layer and time from left to right. */

import { computed } from "@preact/signals";
import { greatest, least } from "d3-array";
import { timeAxis, timeScale } from "../chart/axes";
import { Card, type Chart } from "../chart/Card";
import { colorScale } from "../chart/colors";
import { longTable, shownLines, tablesOf } from "../chart/lines";
import { headingOf, TimeCursor, timeZoomed, zoomTime } from "../chart/overTime";
import type { Frame, Hit } from "../chart/Panel";
import { raster } from "../chart/raster";
import { stripHeight, stripPlot } from "../chart/strips";
import { shownCurve, shownName, shownRuns } from "../data/baseline";
import { clickHint, folding, type Row, rows, type Span, spanOf, toggleBlock } from "../data/blocks";
import { describe, formatValue, layerStatistics } from "../data/catalog";
import { type Layer, lacksGradient } from "../data/layers";
import type { Run } from "../data/run";
import { filtered, hovered, hoverProps, openLayer } from "../data/selection";
import {
  describeMoment,
  endOf,
  indexAt,
  indexFor,
  moveCursorNear,
  timesOf,
  whyAbsent,
} from "../data/time";
import { formatCount, plural } from "../format";
import { bound, Select, StatisticOptions } from "../shell/controls";
import { Name, runLabel } from "../shell/Name";
import { type Range, state } from "../state";
import { theme } from "../theme";
import { severityOf } from "./Findings";

/** The last measurement has no time after it, so it gets this much room of its own. */
const LAST_PIXELS = 14;
const EXTREMES_ABOVE = 12;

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
      hint={`${describe(shownName(name)).about} Layers run from the input at the top to the output. A colour lasts until the next measurement. Click a row to open it.`}
      controls={
        <Select label="Heat map statistic" {...bound(state.heat)} value={name}>
          <StatisticOptions names={layerStatistics.value} />
        </Select>
      }
      needs={tablesOf(name)}
      file={() => [shownName(name)]}
      chart={() => heatMap(name)}
    >
      {filtered.value.length > EXTREMES_ABOVE && <Extremes name={name} />}
    </Card>
  );
}

/** Each layer's value at the cursor. */
function valuesNow(run: Run, layers: Layer[], name: string, index: number) {
  return layers
    .map((layer) => ({
      run,
      layer,
      index,
      value: shownCurve(run, layer, name)?.values[index] ?? NaN,
    }))
    .filter(({ value }) => !Number.isNaN(value));
}

function Extremes({ name }: { name: string }) {
  const all = shownRuns.value.flatMap((run) =>
    valuesNow(run, filtered.value, name, indexFor(run, name)),
  );
  const ends = {
    Least: least(all, ({ value }) => value),
    Greatest: greatest(all, ({ value }) => value),
  };
  return (
    <p class="extremes">
      {Object.entries(ends).map(
        ([label, end]) =>
          end && (
            <button
              key={label}
              type="button"
              class="chip"
              onClick={() => openLayer(end.layer)}
              {...hoverProps([end.layer])}
            >
              <small>
                {label} at step {formatCount(end.run.steps[end.index])}
                {shownRuns.value.length > 1 && ` of ${runLabel(end.run.name)}`}
              </small>
              <Name text={end.layer.names.get(end.run) ?? ""} />
              <b>{formatValue(shownName(name), end.value)}</b>
            </button>
          ),
      )}
    </p>
  );
}

interface Strip extends Row, Span {
  /** Of its layers, those that have weights and never a gradient. */
  idle: number;
}

function stripsOf(run: Run, name: string): Strip[] {
  const none = run.steps.map(() => NaN);
  return rows.value.flatMap((row) => {
    const span = spanOf(run, row, name);
    const idle = row.layers.filter((layer) => lacksGradient(run, layer, name)).length;
    if (!span && !idle && !severityOf(row.layers, run)) return [];
    const { low, high } = span ?? { low: none, high: none };
    const label = row.block ? row.label : (row.layers[0].names.get(run) ?? "");
    return {
      ...row,
      label,
      idle,
      high,
      low: describe(shownName(name)).fold === "max" ? high : low,
    };
  });
}

function heatMap(name: string): Chart | string {
  const maps = shownRuns.value.map((run) => ({ run, strips: stripsOf(run, name) }));
  const all = maps.flatMap(({ strips }) => strips);
  if (!all.length) return "No layer that passes the filter has this statistic.";
  const isSplit = all.some(({ low, high }) => low !== high);
  const halves = ({ low, high }: Strip) => (isSplit ? [high, low] : [high]);
  const colors = colorScale(shownName(name), all.flatMap(halves));
  const x = timeAxis();
  const ends = new Set(maps.map(({ run }) => `${timesOf(run)[0]} ${endOf(run)}`));
  const hasGaps = ends.size > 1 || all.some(({ high }) => high.includes(NaN));

  return {
    height: stripHeight(Math.max(...maps.map(({ strips }) => strips.length)), folding.value),
    panels: maps.map(({ run, strips }) => ({
      run: headingOf([run]),
      caption: strips.length ? undefined : "no values",
      plot: (size) =>
        stripPlot(
          size,
          strips.map(({ block, label, layers, idle }) => ({
            name: block ? `${label} ▸` : label,
            severity: severityOf(layers, run),
            remark: idle ? `no gradient${block ? ` in ${plural(idle, "layer")}` : ""}` : "",
          })),
          (width) => {
            const scale = timeScale(x, [0, width - LAST_PIXELS]);
            const domain: Range = [x.scale.domain[0], scale.invert(width)];
            const end = scale.invert(scale(endOf(run)) + LAST_PIXELS);
            const image = raster(timesOf(run), end, strips.flatMap(halves), colors, strips.length);
            return { x: { ...x, scale: { ...x.scale, domain } }, image };
          },
        ),
      overlay: (frame) => (
        <>
          <Outline strips={strips} frame={frame} />
          <TimeCursor frame={frame} runs={[run]} onColor />
        </>
      ),
      probe: (frame, px, py) => {
        const strip = strips[Math.min(strips.length - 1, Math.floor(frame.invertY(py)))];
        const index = indexAt(run, frame.invertX(px));
        return strip && index >= 0 ? hit(run, name, strip, index) : undefined;
      },
      xs: () => timesOf(run),
      rows: strips.length,
      zoom: zoomTime,
    })),
    legend: [
      ...colors.legend,
      ...(hasGaps ? [{ label: "No value", color: theme.value.grid, area: 1 }] : []),
    ],
    notes: [
      ...(all.some(({ block }) => block)
        ? [`A block shows its greatest value${isSplit ? " above its least" : ""}.`]
        : []),
      ...new Set(
        maps.flatMap(({ run }) => whyAbsent(run, name, indexAt(run, x.scale.domain[0])) ?? []),
      ),
    ],
    zoomed: timeZoomed.value,
    table: () => longTable(shownLines(name, filtered.value)),
  };
}

function hit(run: Run, name: string, strip: Strip, index: number): Hit {
  const { block, label, layers } = strip;
  const all = valuesNow(run, layers, name, index).sort((a, b) => b.value - a.value);
  const ends = all
    .filter((_, i) => i === 0 || i === all.length - 1)
    .map(({ layer, value }) => ({
      label: `${layer.names.get(run)}/${shownCurve(run, layer, name)?.tensor.name}`,
      value: formatValue(shownName(name), value),
      strong: true,
    }));
  return {
    layers,
    tip: {
      title: describeMoment(run, index),
      rows: ends.length ? ends : [{ label, value: formatValue(name, NaN) }],
      footer: whyAbsent(run, name, index) ?? clickHint(strip),
    },
    activate: () => {
      if (block) return toggleBlock(block);
      moveCursorNear(timesOf(run)[index]);
      openLayer(layers[0]);
    },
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

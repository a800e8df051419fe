/** Lines against time, in one panel for each run or all in one, on shared axes. */

import { format } from "d3-format";
import { describe, formatValue, wantsLog } from "../data/catalog";
import type { Run } from "../data/run";
import { runColor, runs } from "../data/runs";
import {
  describeMoment,
  indexNear,
  measuredTimes,
  moveCursorNear,
  timesOf,
  visibleRange,
} from "../data/time";
import { plural } from "../format";
import { runLabel } from "../shell/Name";
import { dash, isHollow, shape, theme } from "../theme";
import { cartesian, extent, isSize, timeAxis, valueAxis } from "./axes";
import type { Chart } from "./Card";
import { type LegendItem, layerLegend } from "./Legend";
import { type Drawn, guideMarks, lineMarks } from "./lineMarks";
import { type Guide, type Line, layersOf, longTable, smoothed } from "./lines";
import { headingOf, runGroups, TimeCursor, timeZoomed, zoomTime } from "./overTime";
import type { Frame, Hit } from "./Panel";

const MOST_TIP_ROWS = 12;
const HIGHLIGHT_PIXELS = 24;
const MOST_MARKED_RUNS = 3;
const THIN_ABOVE = 40;

interface Options {
  lines: Line[];
  label: string;
  scale?: "auto" | "linear" | "log";
  smoothing?: number;
  guides?: Guide[];
  /** Explains dashes and marks. */
  key?: LegendItem[];
  notes?: string[];
  /** The most layers that the legend lists by name. */
  mostNamed?: number;
  /** The runs of each panel, where that is not the user's choice. */
  groups?: Run[][];
  /** Colour stands for the run, not the layer. */
  byRun?: boolean;
  warning?(group: Run[]): string | undefined;
}

export function lineChart(options: Options): Chart {
  const { guides = [], smoothing = 0, groups = runGroups.value } = options;
  // With one layer, colour is free, and tells many runs apart better than markers do.
  const isOneLayer = groups[0].length > MOST_MARKED_RUNS && layersOf(options.lines).length === 1;
  const byRun = options.byRun || isOneLayer;
  const lines = options.lines.map((line) =>
    isOneLayer ? { ...line, color: runColor(line.run.name) } : line,
  );
  const statistics = [...new Set(lines.map((line) => line.statistic))];
  const [low, high] = extent(lines.map((line) => line.values));
  const { scale = "auto" } = options;
  const log =
    scale === "auto"
      ? statistics.some((name) => wantsLog(name, low, high)) && low >= 0
      : scale === "log";

  // Colour is taken by the layer, so overlaid runs differ by marker, and by dash if that is free.
  const marksRuns = !byRun && groups[0].length > 1 && lines.some((line) => line.layer);
  const dashesRuns = marksRuns && lines.every((line) => !line.dash);
  const thin = lines.length / groups.length > THIN_ABOVE;
  const singledOut = lines.some((line) => line.faint);
  const drawn: Drawn[] = lines.map((line) => {
    const position = runs.value.indexOf(line.run);
    return {
      ...line,
      shown: smoothing ? smoothed(line.values, smoothing, log) : line.values,
      dash: dashesRuns ? dash(position) : line.dash,
      runMarker: marksRuns ? position : undefined,
      width: line.faint ? 1.25 : singledOut ? 2.5 : thin ? 1 : 1.75,
    };
  });

  const visible = [...lines, ...guides].map(({ run, values }) => inView(run, values));
  // Guides need room for their labels: above a line, or inside a shaded floor.
  const y = valueAxis(options.label, extent(visible, log ? isSize : undefined), log, {
    above: guides.some(({ shaded }) => !shaded) ? 2 : 1,
    below: guides.some(({ shaded }) => shaded) ? 2.4 : 1,
  });
  if (statistics.every((name) => describe(name).unit === "%")) y.format = format("~p");
  const x = timeAxis();

  return {
    panels: groups.map((group) => {
      const own = drawn.filter(({ run }) => group.includes(run));
      const ownGuides = guides.filter(({ run }) => group.includes(run));
      return {
        run: headingOf(group),
        warning: options.warning?.(group) ?? (log ? offScale(own) : undefined),
        caption: !own.length
          ? "not recorded in this run"
          : isOneLayer && !options.byRun
            ? layersOf(own)[0]?.name
            : undefined,
        plot: (size) =>
          cartesian(size, x, y, [
            ...guideMarks(ownGuides, y),
            ...own.flatMap((line) => lineMarks(line, y)),
          ]),
        overlay: (frame) => <TimeCursor frame={frame} runs={group} />,
        probe: (frame, px, py) =>
          probe(own, frame, px, py, group.length > 1, statistics.length > 1),
        xs: () => measuredTimes(group),
        zoom: zoomTime,
      };
    }),
    legend: [
      ...(byRun ? [] : layerLegend(layersOf(lines), options.mostNamed)),
      ...runLegend(lines, groups[0].length > 1, marksRuns, dashesRuns),
      ...(options.key ?? []),
    ],
    notes: options.notes,
    zoomed: timeZoomed.value,
    table: () => longTable(drawn, smoothing ? (line) => line.shown : undefined),
  };
}

/** The values inside the zoom, with one more on each side for the lines that leave it. */
function inView(run: Run, values: Float64Array): Float64Array {
  const [from, to] = visibleRange.value;
  const times = timesOf(run);
  const last = times.findIndex((time) => time >= to);
  return values.subarray(
    Math.max(
      0,
      times.findLastIndex((time) => time <= from),
    ),
    last < 0 ? undefined : last + 1,
  );
}

function offScale(lines: Line[]): string | undefined {
  const count = lines.reduce((sum, { values }) => sum + values.filter((v) => v <= 0).length, 0);
  if (!count) return undefined;
  return `A log axis cannot show ${plural(count, "value")} at or below zero, marked ▾.`;
}

function runLegend(
  lines: Line[],
  overlaid: boolean,
  marked: boolean,
  dashed: boolean,
): LegendItem[] {
  if (!overlaid) return [];
  return runs.value.flatMap((run, i) => {
    const line = lines.find((other) => other.run === run);
    if (!line) return [];
    if (!marked) return { label: runLabel(run.name), color: line.color };
    return {
      label: runLabel(run.name),
      color: theme.value.muted,
      shape: shape(i),
      hollow: isHollow(i),
      dash: dashed ? dash(i) : undefined,
    };
  });
}

function probe(
  lines: Drawn[],
  frame: Frame,
  px: number,
  py: number,
  namesRun: boolean,
  namesStatistic: boolean,
): Hit | undefined {
  const indices = new Map(
    [...new Set(lines.map(({ run }) => run))].map((run) => [run, indexNear(run, frame.x, px)]),
  );
  const points = lines.flatMap((line) => {
    const index = indices.get(line.run) as number;
    if (!Number.isFinite(line.values[index])) return [];
    const [x, height] = [frame.x(timesOf(line.run)[index]), frame.y(line.shown[index])];
    const y = Number.isFinite(height) ? height : frame.bottom;
    return { line, index, x, y, distance: Math.hypot(y - py, (x - px) / 2) };
  });
  const closest = points.sort((a, b) => a.distance - b.distance).slice(0, MOST_TIP_ROWS);
  if (!closest.length) return undefined;
  const [best] = closest;
  const { run, layer, color } = best.line;
  return {
    layers: layer && Math.abs(best.y - py) < HIGHLIGHT_PIXELS ? [layer] : [],
    dot: { x: best.x, y: best.y, color },
    activate: () => moveCursorNear(timesOf(run)[best.index]),
    tip: {
      title: describeMoment(run, best.index),
      rows: closest
        .sort((a, b) => a.y - b.y)
        .map(({ line, index }) => ({
          color: line.color,
          dash: line.dash ?? "",
          label: [
            namesRun && runLabel(line.run.name),
            line.layer && `${line.tensor.layer}/${line.tensor.name}`.replace(/\/output$/, ""),
            (namesStatistic || !line.layer) && describe(line.statistic).label,
            line.run.steps[index] !== run.steps[best.index] && `step ${line.run.steps[index]}`,
          ]
            .filter(Boolean)
            .join(" · "),
          value:
            formatValue(line.statistic, line.values[index]) +
            (line.shown === line.values
              ? ""
              : ` (smoothed ${formatValue(line.statistic, line.shown[index])})`),
          strong: line === best.line,
        })),
      footer:
        points.length > closest.length ? `and ${points.length - closest.length} more` : undefined,
    },
  };
}

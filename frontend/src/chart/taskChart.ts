/** Draws the charts of the `task` route: named rows along one axis, or lines against the step. */

import * as Plot from "@observablehq/plot";
import { least, range } from "d3-array";
import { format } from "d3-format";
import type { TaskChart, TaskLines, TaskRow, TaskRows, Tone } from "../data/api";
import { shortName } from "../data/names";
import { formatCount, formatNumber, shortened, textWidth } from "../format";
import type { Range } from "../state";
import { theme } from "../theme";
import { type Axis, cartesian, exactAxis, extent, MARGIN, valueAxis, xAxisMark } from "./axes";
import type { Cell } from "./download";
import type { LegendItem } from "./Legend";
import type { PanelSpec } from "./Panel";

const ROW_PIXELS = 34;
const PACKED_ROW_PIXELS = 18;
const LINES_PIXELS = 190;
const SIDE = 10;
const MOST_ROOMY_ROWS = 8;
const MOST_WIDER = 1000;

function colorOf(tone: Tone): string {
  const { runs, muted, error } = theme.value;
  return { measured: runs[6], validation: runs[3], reference: muted, fault: error }[tone];
}

const known = (values: (number | null | undefined)[]) => values.map((value) => value ?? NaN);

function numbersOf(chart: TaskChart): number[] {
  const levels = chart.levels.map(({ value }) => value);
  if (chart.mark === "line") return known([...levels, ...chart.lines.flatMap((l) => l.values)]);
  const ofRows = chart.rows.flatMap((row) => [row.value, ...(row.range ?? []), ...boxOf(row)]);
  return known([...levels, ...chart.includes, ...ofRows, chart.mark === "bar" ? 0 : null]);
}

/** One deviation around the mean, but never beyond the values themselves. */
function boxOf({ value, std, range: ends }: TaskRow): number[] {
  if (value === null || std === null) return [];
  return [
    Math.max(value - std, ends?.[0] ?? -Infinity),
    Math.min(value + std, ends?.[1] ?? Infinity),
  ];
}

/** The charts share an axis of values, unless that would leave nothing to see in one of them. */
export function axesOf(charts: TaskChart[]): Axis[] {
  const shared = axisOver(charts);
  const width = ({ scale: { domain } }: Axis) => domain[1] - domain[0];
  const own = charts.map((chart) => axisOver([chart]));
  const fits =
    shared.scale.type === "log" || own.every((axis) => MOST_WIDER * width(axis) > width(shared));
  return fits ? charts.map(() => shared) : own;
}

function axisOver(charts: TaskChart[]): Axis {
  const [first] = charts;
  const ends = extent(charts.map(numbersOf));
  if (first.mark === "line") {
    const log = ends[0] > 0 && charts.some((chart) => chart.mark === "line" && chart.is_log);
    return valueAxis(first.axis, ends, log, { above: 3 });
  }
  // An open range needs room in which to run past all that is bounded.
  const isOpen = charts.some(
    (c) => c.mark !== "line" && c.rows.some((r) => r.range?.includes(null)),
  );
  const room = isOpen ? 4 : 1;
  const axis =
    first.mark === "bar" && ends[0] === 0
      ? exactAxis(first.axis, [0, ends[1] || 1])
      : valueAxis(first.axis, ends, false, { above: room, below: room });
  if (first.unit === "share") return { ...axis, format: format("~p") };
  if (first.unit !== "count") return axis;
  return { ...axis, ticks: (count) => axis.ticks(count).filter(Number.isInteger) };
}

export function taskPanel(chart: TaskChart, axis: Axis): PanelSpec {
  return chart.mark === "line" ? linesPanel(chart, axis) : rowsPanel(chart, axis);
}

const levelStroke = () => ({ stroke: theme.value.muted, strokeDasharray: "3 3" });

function rowsPanel(chart: TaskRows, x: Axis): PanelSpec {
  const { mark, levels } = chart;
  const rows = chart.rows.map((row, i) => ({ ...row, i, color: colorOf(row.tone) }));
  // Packed rows have their names beside them. The others have theirs above, and all the width.
  const isPacked = mark === "dot" || (mark === "bar" && rows.length > MOST_ROOMY_ROWS);
  const top = levels.length ? 16 : 2;
  return {
    caption: chart.caption,
    height: top + MARGIN.bottom + 4 + rows.length * (isPacked ? PACKED_ROW_PIXELS : ROW_PIXELS),
    rows: rows.length,
    xs: () => [(x.scale.domain[0] + x.scale.domain[1]) / 2],
    plot: ({ width }) => {
      const { text, muted, grid, axis, surface } = theme.value;
      const longest = Math.max(...rows.map(({ label }) => textWidth(label)));
      const left = isPacked ? Math.min(longest, 0.55 * width) + SIDE : SIDE;
      const texts = isPacked && mark === "bar" ? rows.map((row) => textWidth(row.text)) : [];
      const right = MARGIN.right + Math.max(0, ...texts);
      const inner = width - left - right;
      const y = ({ i }: { i: number }) => i + (isPacked ? 0.5 : 0.72);
      const words = { y: ({ i }: { i: number }) => i + 0.3, stroke: surface, strokeWidth: 3 };
      const valued = rows.filter(({ value }) => value !== null);
      const middle = mark === "bar" ? Infinity : (x.scale.domain[0] + x.scale.domain[1]) / 2;
      const beside = (side: 1 | -1) =>
        Plot.text(
          valued.filter(({ value }) => Number(value) <= middle === side > 0),
          {
            x: "value",
            y,
            text: "text",
            dx: 9 * side,
            textAnchor: side > 0 ? "start" : "end",
            fill: text,
            stroke: surface,
          },
        );
      return {
        marginTop: top,
        marginLeft: left,
        marginRight: right,
        x: { ...x.scale, axis: null },
        y: { type: "linear", domain: [rows.length + 0.1, 0], axis: null },
        color: { type: "identity" },
        marks: [
          Plot.gridX(x.ticks(Math.max(3, inner / 85)), { stroke: grid, strokeOpacity: 1 }),
          Plot.frame({ anchor: "bottom", stroke: axis }),
          xAxisMark(x, inner),
          Plot.ruleX(levels, { x: "value", ...levelStroke() }),
          Plot.text(levels, {
            x: "value",
            text: "label",
            frameAnchor: "top",
            dy: -13,
            fill: muted,
          }),
          mark === "bar" ? barMarks(valued, y, isPacked ? 0.36 : 0.17) : null,
          mark === "range" ? rangeMarks(rows, y, x.scale.domain) : null,
          mark === "bar"
            ? null
            : Plot.dot(valued, {
                x: "value",
                y,
                r: 4,
                fill: "color",
                stroke: surface,
                className: "value",
              }),
          isPacked
            ? [
                Plot.text(rows, {
                  y,
                  text: ({ label }) => shortName(label, left - SIDE),
                  frameAnchor: "left",
                  textAnchor: "end",
                  dx: -6,
                  fill: text,
                }),
                beside(1),
                beside(-1),
                Plot.text(
                  rows.filter(({ value }) => value === null),
                  { y, text: "text", frameAnchor: "left", dx: 4, fill: muted },
                ),
              ]
            : [
                Plot.text(rows, {
                  ...words,
                  text: (row) => shortened(row.label, inner - textWidth(row.text) - SIDE),
                  frameAnchor: "left",
                  fill: text,
                }),
                Plot.text(rows, { ...words, text: "text", frameAnchor: "right", fill: muted }),
              ],
        ],
      };
    },
    probe: (frame, _, py) => {
      const row = rows[Math.floor(frame.invertY(py))];
      return (
        row && {
          tip: {
            title: chart.axis,
            rows: [
              {
                color: row.color,
                label: row.label,
                value: row.text || formatNumber(row.value ?? NaN),
                strong: true,
              },
            ],
          },
        }
      );
    },
  };
}

type Placed = TaskRow & { i: number; color: string };

/** A bar of length 0 keeps its foot, which tells it from one that was not recorded. */
function barMarks(rows: Placed[], y: (row: Placed) => number, half: number): Plot.Markish {
  const across = { y1: (row: Placed) => y(row) - half, y2: (row: Placed) => y(row) + half };
  const opacity = ({ tone }: Placed) => (tone === "reference" ? 0.4 : 1);
  return [
    Plot.rect(rows, {
      ...across,
      x1: 0,
      x2: "value",
      fill: "color",
      fillOpacity: opacity,
      className: "value",
    }),
    Plot.ruleX(rows, { ...across, x: 0, stroke: "color", strokeWidth: 2 }),
  ];
}

function rangeMarks(rows: Placed[], y: (row: Placed) => number, domain: Range): Plot.Markish {
  const across = (half: number) => ({
    y1: (row: Placed) => y(row) - half,
    y2: (row: Placed) => y(row) + half,
  });
  const ranged = rows.filter((row) => row.range);
  const end = (side: number) => (row: Placed) => row.range?.[side] ?? domain[side];
  return [
    Plot.rect(
      rows.filter((row) => boxOf(row).length),
      {
        ...across(0.17),
        x1: (row) => boxOf(row)[0],
        x2: (row) => boxOf(row)[1],
        fill: "color",
        fillOpacity: 0.4,
      },
    ),
    Plot.ruleY(ranged, {
      y,
      x1: end(0),
      x2: end(1),
      stroke: "color",
      strokeWidth: 1.5,
      className: "value",
    }),
    ...[0, 1].flatMap((side) => [
      Plot.ruleX(
        ranged.filter((row) => row.range?.[side] !== null),
        { ...across(0.14), x: end(side), stroke: "color", strokeWidth: 1.5 },
      ),
      Plot.dot(
        ranged.filter((row) => row.range?.[side] === null),
        { x: end(side), y, symbol: "triangle", rotate: side ? 90 : -90, r: 3, fill: "color" },
      ),
    ]),
  ];
}

function linesPanel(chart: TaskLines, y: Axis): PanelSpec {
  const [from, to] = extent(chart.lines.map(({ steps }) => steps));
  const steps = exactAxis("Step", from < to ? [from, to] : [Math.max(0, from - 1), to + 1]);
  const x: Axis = {
    ...steps,
    ticks: (count) => steps.ticks(count).filter(Number.isInteger),
    format: (step) => format(step < 1000 ? "d" : "~s")(step),
  };
  const lines = chart.lines.map((line) => ({
    ...line,
    values: known(line.values),
    color: colorOf(line.tone),
  }));
  return {
    caption: chart.caption,
    height: LINES_PIXELS,
    plot: (size) =>
      cartesian(size, x, y, [
        Plot.ruleY(chart.levels, { y: "value", ...levelStroke() }),
        ...lines.flatMap(({ steps, values, color, tone }) => {
          const at = { x: (i: number) => steps[i], y: (i: number) => values[i] };
          const has = (i: number) => Number.isFinite(values[i]);
          const all = range(steps.length);
          return [
            Plot.line(all, {
              ...at,
              stroke: color,
              strokeWidth: 1.75,
              strokeDasharray: tone === "reference" ? "3 3" : undefined,
              className: "value",
            }),
            Plot.dot(
              all.filter((i) => has(i) && !has(i - 1) && !has(i + 1)),
              { ...at, r: 3, fill: color },
            ),
          ];
        }),
        Plot.text(chart.levels, {
          y: "value",
          text: "label",
          frameAnchor: "right",
          dy: -8,
          fill: theme.value.muted,
          stroke: theme.value.surface,
        }),
      ]),
    probe: (frame, px, py) => {
      const points = lines.flatMap(({ label, color, steps, values }) => {
        const finite = range(steps.length).filter((i) => Number.isFinite(values[i]));
        const i = least(finite, (each) => Math.abs(frame.x(steps[each]) - px));
        return i === undefined
          ? []
          : {
              label,
              color,
              step: steps[i],
              value: values[i],
              x: frame.x(steps[i]),
              y: frame.y(values[i]),
            };
      });
      const best = least(points, (point) => Math.hypot(point.x - px, point.y - py));
      return (
        best && {
          dot: best,
          tip: {
            title: `Step ${formatCount(best.step)}`,
            rows: points.map((point) => ({
              color: point.color,
              label:
                point.step === best.step
                  ? point.label
                  : `${point.label} · step ${formatCount(point.step)}`,
              value: formatNumber(point.value),
              strong: point === best,
            })),
          },
        }
      );
    },
  };
}

/** Rows are named where they stand, so only lines and the parts of a range need a legend. */
export function taskLegend(charts: TaskChart[]): LegendItem[] {
  const color = theme.value.muted;
  const items = charts.flatMap((chart): LegendItem[] => {
    if (chart.mark === "line") {
      return chart.lines.map(({ label, tone }) => ({
        label,
        color: colorOf(tone),
        dash: tone === "reference" ? "3 3" : "",
      }));
    }
    if (chart.mark !== "range") return [];
    return [
      { label: "Mean", color },
      { label: "± deviation", color, area: 0.4 },
      { label: "Range", color, dash: "" },
    ];
  });
  return [...new Map(items.map((item) => [item.label, item])).values()];
}

export const TASK_COLUMNS = [
  "chart",
  "axis",
  "label",
  "step",
  "value",
  "std",
  "low",
  "high",
  "text",
];

export function taskTable(chart: TaskChart): Cell[][] {
  const start = [chart.caption, chart.axis];
  const row = (label: string, numbers: (number | null | undefined)[], text = "") => [
    ...start,
    label,
    ...known(range(5).map((i) => numbers[i])),
    text,
  ];
  const own =
    chart.mark === "line"
      ? chart.lines.flatMap(({ label, steps, values }) =>
          steps.map((step, i) => row(label, [step, values[i]])),
        )
      : chart.rows.map(({ label, value, std, range: ends, text }) =>
          row(label, [null, value, std, ...(ends ?? [])], text),
        );
  return [...own, ...chart.levels.map(({ label, value }) => row(label, [null, value]))];
}

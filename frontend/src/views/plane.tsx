/** Layers as points (I(X;T), I(T;Y)), joined through time or through depth. */

import * as Plot from "@observablehq/plot";
import { batch } from "@preact/signals";
import { least, range } from "d3-array";
import { cartesian, exactAxis, extent, timeAxis, timeScale, valueAxis } from "../chart/axes";
import type { Chart } from "../chart/Card";
import { layerLegend } from "../chart/Legend";
import { layersOf } from "../chart/lines";
import { headingOf, overlaid, runGroups } from "../chart/overTime";
import type { Frame, Hit } from "../chart/Panel";
import { axisLabel } from "../data/catalog";
import {
  CEILING_LABELS,
  type Coordinate,
  ceilingOf,
  ceilingWarning,
  nothingToDraw,
} from "../data/information";
import { layerColor, mainCurve } from "../data/layers";
import type { Run } from "../data/run";
import { runNotes, runs } from "../data/runs";
import { layerClass, selected } from "../data/selection";
import {
  describeMoment,
  formatTime,
  fullRange,
  moveCursorToStep,
  timeName,
  timesOf,
} from "../data/time";
import { formatNumber } from "../format";
import { runLabel } from "../shell/Name";
import { state } from "../state";
import { dash, isHollow, shape, theme } from "../theme";
import { isPoint, type Path, Present, runIndex } from "./PlanePresent";

const CHAINS = 12;
const REACH_PIXELS = 40;

export function plane(): Chart | string {
  const paths: Path[] = runs.value.flatMap((run) =>
    selected.value.flatMap((layer) => {
      const [x, y] = [mainCurve(run, layer, "info_xt"), mainCurve(run, layer, "info_ty")];
      return x && y ? { run, layer, tensor: x.tensor, x: x.values, y: y.values } : [];
    }),
  );
  if (!paths.length)
    return nothingToDraw(runs.value.some((run) => run.has("info_xt")) ? "info_ty" : "info_xt");

  const axis = (name: Coordinate, zoom: typeof state.planeX, values: Float64Array[]) =>
    zoom.value
      ? exactAxis(axisLabel(name), zoom.value)
      : valueAxis(
          axisLabel(name),
          extent([...values, ...runs.value.map((run) => ceilingOf(run, name))]),
          false,
          { above: name === "info_ty" ? 2 : 1 },
        );
  const x = axis(
    "info_xt",
    state.planeX,
    paths.map((path) => path.x),
  );
  const y = axis(
    "info_ty",
    state.planeY,
    paths.map((path) => path.y),
  );
  // Most of the movement comes early, and a linear scale would paint it all in one colour.
  const progress = timeScale(timeAxis(fullRange.value, true), [0, 1]);
  const chain = state.plane.value === "chain";
  const [start, end] = fullRange.value.map(formatTime);

  return {
    panels: runGroups.value.map((group) => {
      const own = paths.filter(({ run }) => group.includes(run));
      const estimators = [...new Set(group.flatMap((run) => run.info.estimators))];
      return {
        run: headingOf(group),
        caption: own.length
          ? `Estimator: ${estimators.join(", ") || "not named"}`
          : "not recorded in this run",
        warning: ceilingWarning(group, ["info_xt", "info_ty"]),
        plot: (size) =>
          cartesian(size, x, y, [
            ceilings(group),
            chain ? group.map((run) => chains(run, own, progress)) : own.map(trail),
          ]),
        overlay: (frame) => <Present paths={own} frame={frame} progress={progress} />,
        probe: (frame, px, py) => probe(own, frame, px, py),
        zoomsY: true,
        zoom: (xs, ys) =>
          batch(() => {
            state.planeX.value = xs ?? null;
            if (ys || !xs) state.planeY.value = ys ?? null;
          }),
      };
    }),
    legend: [
      ...layerLegend(layersOf(paths)),
      ...(overlaid.value
        ? runs.value.map((run, i) => ({
            label: runLabel(run.name),
            color: theme.value.muted,
            shape: shape(i),
            hollow: isHollow(i),
          }))
        : []),
      ...(chain || state.pathColor.value === "time"
        ? [{ label: `${timeName.value} (log scale)`, ramp: theme.value.time, from: start, to: end }]
        : []),
    ],
    notes: runNotes(),
    zoomed: !!(state.planeX.value || state.planeY.value),
    table: () => [
      ["run", "step", "epoch", "layer", "tensor", "info_xt", "info_ty"],
      ...paths.flatMap(({ run, tensor, x, y }) =>
        run.info.steps.map((step, i) => [
          run.name,
          step,
          run.epochs[i],
          tensor.layer,
          tensor.name,
          x[i],
          y[i],
        ]),
      ),
    ],
  };
}

function ceilings(group: Run[]): Plot.Markish[] {
  const levels = (name: Coordinate) =>
    [...new Set(group.map((run) => extent([ceilingOf(run, name)])[1]))].filter(Number.isFinite);
  const { muted } = theme.value;
  const corner = levels("info_xt")[0];
  const rule = { stroke: muted, strokeDasharray: "3 3", clip: true };
  const text = (name: Coordinate) => ({
    text: (level: number) => `${CEILING_LABELS[name]} = ${formatNumber(level)}`,
    fill: muted,
    clip: true,
  });
  return [
    Plot.ruleX(levels("info_xt"), rule),
    Plot.ruleY(levels("info_ty"), rule),
    Plot.text(levels("info_xt"), {
      ...text("info_xt"),
      x: Number,
      frameAnchor: "bottom",
      textAnchor: "end",
      dx: -5,
      dy: -5,
    }),
    Plot.text(levels("info_ty"), {
      ...text("info_ty"),
      y: Number,
      x: corner,
      frameAnchor: "right",
      textAnchor: "end",
      dx: -5,
      dy: -7,
    }),
  ];
}

/** The whole path, faintly. `Present` paints the part that has been travelled. */
function trail({ layer, x, y }: Path): Plot.Markish {
  return Plot.line(range(x.length), {
    x,
    y,
    stroke: theme.value.axis,
    strokeOpacity: 0.55,
    strokeWidth: 1,
    clip: true,
    className: `mark ${layerClass([layer])}`,
  });
}

/** The chain of layers at a few times spread over the axis. */
function chains(run: Run, paths: Path[], progress: (time: number) => number): Plot.Markish[] {
  const shares = Array.from(timesOf(run), (time) => progress(time));
  const nearest = (share: number) =>
    least(range(shares.length), (i) => Math.abs(shares[i] - share)) ?? 0;
  const moments = new Set(range(CHAINS).map((i) => nearest(i / (CHAINS - 1))));
  return [...moments].map((i) => {
    const points = paths
      .filter((path) => path.run === run && isPoint(path, i))
      .map(({ x, y }) => [x[i], y[i]]);
    const color = theme.value.time(shares[i] || 0);
    return [
      Plot.line(points, {
        stroke: color,
        strokeDasharray: dash(runIndex(run)),
        strokeOpacity: 0.45,
        strokeWidth: 1,
        clip: true,
      }),
      Plot.dot(points, { fill: color, fillOpacity: 0.7, r: 2, clip: true }),
    ];
  });
}

function probe(paths: Path[], frame: Frame, px: number, py: number): Hit | undefined {
  let best: { path: Path; i: number } | undefined;
  let reach = REACH_PIXELS;
  for (const path of paths) {
    for (let i = 0; i < path.x.length; i++) {
      const distance = Math.hypot(frame.x(path.x[i]) - px, frame.y(path.y[i]) - py);
      if (distance <= reach) [best, reach] = [{ path, i }, distance];
    }
  }
  if (!best) return undefined;
  const { run, layer, tensor, x, y } = best.path;
  const { i } = best;
  return {
    layers: [layer],
    dot: { x: frame.x(x[i]), y: frame.y(y[i]), color: layerColor(layer) },
    activate: () => moveCursorToStep(run, run.steps[i]),
    tip: {
      title: overlaid.value ? `${runLabel(run.name)} · ${tensor.layer}` : tensor.layer,
      rows: [
        { label: "I(X;T)", value: `${formatNumber(x[i])} bits`, strong: true },
        { label: "I(T;Y)", value: `${formatNumber(y[i])} bits`, strong: true },
      ],
      footer: describeMoment(run, i),
    },
  };
}

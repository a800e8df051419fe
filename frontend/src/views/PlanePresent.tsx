/** The part of the information plane that follows the time cursor. */

import { range } from "d3-array";
import { useMemo } from "preact/hooks";
import { overlaid } from "../chart/overTime";
import type { Frame } from "../chart/Panel";
import type { TensorInfo } from "../data/api";
import { type Layer, layerColor } from "../data/layers";
import { shortName } from "../data/names";
import type { Run } from "../data/run";
import { runs } from "../data/runs";
import { layerClass } from "../data/selection";
import { indexNow, timesOf } from "../data/time";
import { textWidth } from "../format";
import { state } from "../state";
import { dash, isHollow, shape, theme } from "../theme";

export interface Path {
  run: Run;
  layer: Layer;
  tensor: TensorInfo;
  x: Float64Array;
  y: Float64Array;
}

interface Props {
  paths: Path[];
  frame: Frame;
  /** From 0 to 1 over the time axis. */
  progress(time: number): number;
}

const TIME_SHADES = 32;
const LEAST_STEP_PIXELS = 1.5;
const MOST_LABELS = 16;
const LABEL_HEIGHT = 13;
const LABEL_GAP = 6;
const LEADER_HEIGHT = 25;

export const isPoint = ({ x, y }: Path, i: number) => Number.isFinite(x[i] + y[i]);
export const runIndex = (run: Run) => (overlaid.value ? runs.value.indexOf(run) : 0);
const pixel = (frame: Frame, { x, y }: Path, i: number) =>
  `${frame.x(x[i]).toFixed(1)} ${frame.y(y[i]).toFixed(1)}`;

export function Present({ paths, frame, progress }: Props) {
  const now = new Map(runs.value.map((run) => [run, indexNow(run)]));
  const points = paths.flatMap((path) => {
    const i = now.get(path.run) as number;
    return isPoint(path, i) ? { path, x: frame.x(path.x[i]), y: frame.y(path.y[i]) } : [];
  });
  const { surface, text } = theme.value;
  const labels = placeLabels(points, frame);
  return (
    <>
      {state.plane.value === "chain"
        ? runs.value.map((run) => (
            <polyline
              key={run.name}
              class="chain"
              points={points
                .filter(({ path }) => path.run === run)
                .map(({ x, y }) => `${x},${y}`)
                .join(" ")}
              fill="none"
              stroke={text}
              stroke-width="1.75"
              stroke-linejoin="round"
              stroke-dasharray={dash(runIndex(run))}
            />
          ))
        : paths.map((path, key) => (
            <Travelled
              key={key}
              path={path}
              until={now.get(path.run) as number}
              frame={frame}
              progress={progress}
            />
          ))}
      {points.map(({ path, x, y }, i) => (
        <g
          key={i}
          class={`point mark ${layerClass([path.layer])}`}
          transform={`translate(${x} ${y})`}
        >
          <path
            d={shape(runIndex(path.run), points.length > MOST_LABELS ? 50 : 110)}
            fill={isHollow(runIndex(path.run)) ? surface : layerColor(path.layer)}
            stroke={isHollow(runIndex(path.run)) ? layerColor(path.layer) : surface}
            stroke-width="1.5"
          />
          {labels[i] && labels[i].top < y - LEADER_HEIGHT && (
            <path d={`M0 -7V${-LEADER_HEIGHT}`} stroke={theme.value.axis} />
          )}
          {labels[i] && (
            <text
              x={labels[i].left - x}
              y={labels[i].top - y + 10}
              fill={text}
              stroke={surface}
              stroke-width="3"
              stroke-linejoin="round"
              paint-order="stroke"
            >
              {labels[i].name}
            </text>
          )}
        </g>
      ))}
    </>
  );
}

/** Steps of one shade make one piece, and tiny steps are joined, so that a long path paints quickly. */
function piecesOf(path: Path, frame: Frame, progress: Props["progress"]) {
  const pieces: { shade: number; first: number; steps: string[] }[] = [];
  const times = timesOf(path.run);
  let pen = 0;
  for (const i of range(1, times.length)) {
    const middle = (progress(times[i - 1]) + progress(times[i])) / 2;
    const shade = Math.round((middle || 0) * TIME_SHADES) / TIME_SHADES;
    if (pieces.at(-1)?.shade !== shade) pieces.push({ shade, first: i, steps: [] });
    const { first, steps } = pieces[pieces.length - 1];
    const joined = isPoint(path, i - 1);
    const start = joined && i === first ? `M${pixel(frame, path, i - 1)}` : "";
    const length = Math.hypot(
      frame.x(path.x[i]) - frame.x(path.x[pen]),
      frame.y(path.y[i]) - frame.y(path.y[pen]),
    );
    const tiny = joined && !start && length < LEAST_STEP_PIXELS;
    if (!tiny) pen = i;
    steps.push(
      isPoint(path, i) && !tiny ? `${start}${joined ? "L" : "M"}${pixel(frame, path, i)}` : "",
    );
  }
  return pieces.map((piece) => ({ ...piece, whole: piece.steps.join("") }));
}

function Travelled({
  path,
  until,
  frame,
  progress,
}: Omit<Props, "paths"> & { path: Path; until: number }) {
  const pieces = useMemo(() => piecesOf(path, frame, progress), [path, frame]);
  const byTime = state.pathColor.value === "time";
  return (
    <g
      class={`mark ${layerClass([path.layer])}`}
      fill="none"
      stroke={layerColor(path.layer)}
      stroke-width="2"
      stroke-linejoin="round"
      stroke-linecap="round"
    >
      {pieces
        .filter(({ first }) => first <= until)
        .map(({ shade, first, steps, whole }) => (
          <path
            key={first}
            d={first + steps.length <= until ? whole : steps.slice(0, until - first + 1).join("")}
            stroke={byTime ? theme.value.time(shade) : undefined}
          />
        ))}
    </g>
  );
}

/**
 * Puts each name in the first free spot around its point; a name with none is left out. Later
 * points go first, as they are drawn on top.
 */
function placeLabels(points: { path: Path; x: number; y: number }[], frame: Frame) {
  if (points.length > MOST_LABELS) return [];
  const taken = points.map(({ x, y }) => ({ left: x - 6, top: y - 6, width: 12 }));
  const labels = points.toReversed().map(({ path, x, y }) => {
    const name = shortName(path.tensor.layer, 140);
    const width = textWidth(name);
    const spots = [
      [-width / 2, -21],
      [3, -21],
      [9, -6.5],
      [-9 - width, -6.5],
      [-width / 2, 8],
      [-width / 2, -LEADER_HEIGHT - LABEL_HEIGHT],
    ];
    const free = spots
      .map(([dx, dy]) => ({ name, left: x + dx, top: y + dy, width }))
      .find(
        ({ left, top }) =>
          left > frame.left &&
          left + width < frame.right &&
          top > frame.top - 6 &&
          top + LABEL_HEIGHT < frame.bottom &&
          taken.every(
            (box) =>
              left > box.left + box.width ||
              left + width < box.left ||
              Math.abs(top - box.top) >= LABEL_HEIGHT,
          ),
      );
    if (free) taken.push({ ...free, left: free.left - LABEL_GAP, width: width + 2 * LABEL_GAP });
    return free;
  });
  return labels.reverse();
}

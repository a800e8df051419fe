/** Does by keyboard what the pointer does on a chart: reading values, opening, and zooming. */

import { bisectCenter, range } from "d3-array";
import type { Range } from "../state";
import type { Frame, PanelSpec } from "./Panel";

/** A place on a chart, in shares of its width and height from the top left. */
export type Spot = [number, number];

const STOPS = 40;
const MOVES: Record<string, [axis: 0 | 1, direction: number] | undefined> = {
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
  ArrowUp: [1, -1],
  ArrowDown: [1, 1],
};

const middles = (count: number) => range(count).map((i) => (i + 0.5) / count);

/** The shares of the width and of the height at which the keys stop. */
function stopsOf(spec: PanelSpec, { left, right, x }: Frame): number[][] {
  const own = Array.from(spec.xs?.() ?? [], (value) => (x(value) - left) / (right - left));
  const inView = own.filter((share) => share >= 0 && share <= 1);
  return [inView.length ? inView : middles(STOPS), middles(spec.rows || STOPS)];
}

/** A spot halfway between two stops belongs to the later one. */
const nearest = (stops: number[], share: number) => bisectCenter(stops, share + 1e-9);

/** The stop that is nearest to the spot. Rounding must not put it just before its own value. */
export function pixelOf(spec: PanelSpec, frame: Frame, spot: Spot): Spot {
  const { left, right, top, bottom } = frame;
  const [x, y] = stopsOf(spec, frame).map((stops, i) => stops[nearest(stops, spot[i])]);
  return [left + x * (right - left) + 1e-7, top + y * (bottom - top)];
}

/** Acts on a key, which may move `spot`. Returns whether the key has a meaning here. */
export function operate(event: KeyboardEvent, spec: PanelSpec, frame: Frame, spot: Spot): boolean {
  if (event.altKey || event.ctrlKey || event.metaKey) return false;
  const [x, y] = pixelOf(spec, frame, spot);
  const halved = (ends: Range, around: number, invert: (pixel: number) => number) =>
    ends.map((end) => invert((end + around) / 2)) as Range;
  const move = MOVES[event.key];
  if (move) {
    const [axis, direction] = move;
    const stops = stopsOf(spec, frame)[axis];
    const next = nearest(stops, spot[axis]) + direction * (event.shiftKey ? 10 : 1);
    spot[axis] = stops[Math.min(stops.length - 1, Math.max(0, next))];
  } else if (event.key === "Enter") spec.probe?.(frame, x, y)?.activate?.();
  else if (event.key === "-") spec.zoom?.();
  else if (event.key === "+") {
    const xs = halved([frame.left, frame.right], x, frame.invertX);
    spec.zoom?.(xs, halved([frame.bottom, frame.top], y, frame.invertY));
  } else return false;
  return true;
}

/** The one time axis and the one cursor on it that all views share. */

import { batch, computed } from "@preact/signals";
import { bisectCenter, bisectRight, max, min, range } from "d3-array";
import { scaleLinear } from "d3-scale";
import { formatCount, formatNumber } from "../format";
import { type Range, state } from "../state";
import { isOfGradient } from "./catalog";
import type { Run } from "./run";
import { runs } from "./runs";

/** A hand-written loop need not have epochs. */
export const hasEpochs = computed(() => runs.value.every((run) => run.epochs.some((e) => e > 0)));

/** The Steps view is always in steps, and its cursor stops at each of them. */
export const byEveryStep = computed(
  () => state.view.value === "steps" && runs.value.some(({ info }) => info.traced),
);
export const byEpoch = computed(
  () => state.axis.value === "epoch" && hasEpochs.value && !byEveryStep.value,
);
const unit = computed(() => (byEpoch.value ? "epoch" : "step"));
export const timeName = computed(() => (byEpoch.value ? "Epoch" : "Step"));

/** NaN inside an epoch of unknown length. */
export const timesOf = (run: Run) => (byEpoch.value ? run.epochs : run.steps);

/** Reads `ys` at `x`, along straight lines between the known points and beyond the outer ones. */
function along(xs: Float64Array, ys: Float64Array): (x: number) => number {
  const known = range(xs.length).filter((i) => Number.isFinite(xs[i] + ys[i]));
  const [from, to] = [xs, ys].map((values) => known.map((i) => values[i]));
  return known.length > 1 ? scaleLinear(from, to) : () => NaN;
}

/** Places any step of a run on the time axis, also one that was not measured. */
export const timeOfStep = (run: Run) => (byEpoch.value ? along(run.steps, run.epochs) : Number);

/** Every time at which one of these runs was measured, rising. */
export function measuredTimes(group: Run[]): number[] {
  const all = new Set(group.flatMap((run) => [...timesOf(run)].filter(Number.isFinite)));
  return [...all].sort((a, b) => a - b);
}

/** The times at which the cursor stops. */
export const stops = computed(() => {
  const measured = measuredTimes(runs.value);
  return byEveryStep.value ? range(measured[0], (max(runs.value, endOf) ?? 0) + 1) : measured;
});

/** The trace of a live run goes on past its last measurement. */
export const endOf = (run: Run) =>
  max([...timesOf(run), timeOfStep(run)(run.info.traced?.[1] ?? NaN)]) ?? 0;

export const fullRange = computed<Range>(() => {
  const [first, last] = [stops.value[0] ?? 0, max(runs.value, endOf) ?? 0];
  return [first, last > first ? last : first + 1];
});

/**
 * After a switch of the axis, the cursor and the zoom stay in the unit in which they were set. Runs
 * whose epochs differ in length then each keep their own moment, until the user moves on.
 */
const isHeld = computed(
  () => hasEpochs.value && (state.heldIn.value || state.axis.value) !== unit.value,
);
const heldTimesOf = (run: Run) => (byEpoch.value ? run.steps : run.epochs);

export const visibleRange = computed<Range>(() => {
  let zoom = state.zoom.value;
  if (zoom && isHeld.value) {
    const held = zoom;
    const ends = runs.value.flatMap((run) =>
      held.map((end) => along(heldTimesOf(run), timesOf(run))(end)),
    );
    zoom = [min(ends) ?? NaN, max(ends) ?? NaN];
  }
  const [first, last] = fullRange.value;
  return zoom && zoom[0] < last && zoom[1] > first ? zoom : fullRange.value;
});

const heldIndex = (run: Run) =>
  heldTimesOf(run).findLastIndex((t) => t <= (state.time.value ?? Infinity));

/** Where the cursor is for each of these runs, without repeats. It is one time unless it is held. */
export function cursorsOf(group: Run[]): number[] {
  if (!isHeld.value || state.time.value === null) return [cursor.value];
  return [...new Set(group.map((run) => timesOf(run)[heldIndex(run)]).filter(Number.isFinite))];
}

/** With no time chosen, the cursor follows the latest measurement. */
export const cursorIndex = computed((): number => {
  const held = isHeld.value && state.time.value !== null;
  const time = held ? min(cursorsOf(runs.value)) : state.time.value;
  return Math.max(0, bisectRight(stops.value, time ?? Infinity) - 1);
});
export const cursor = computed(() => stops.value[cursorIndex.value] ?? 0);

/** "Step 1,200", or "Epoch 3–6" while the runs are at different times. */
export const cursorLabel = computed(() => {
  const times = cursorsOf(runs.value);
  const ends = new Set([min(times), max(times)].map((time) => formatTime(time ?? NaN)));
  return `${timeName.value} ${[...ends].join("–")}`;
});

/** The run's last measurement at or before the cursor; −1 if there is none. */
export const indexNow = (run: Run) =>
  isHeld.value && state.time.value !== null ? heldIndex(run) : indexAt(run, cursor.value);

/** The same for a statistic. A measurement at a run's close may have come without gradients. */
export function indexFor(run: Run, statistic: string): number {
  const now = indexNow(run);
  return isOfGradient(statistic) && now >= 0 ? run.info.has_gradients.lastIndexOf(true, now) : now;
}

/** Why a measurement lacks a statistic in all layers, where that is known. */
export function whyAbsent(run: Run, statistic: string, index: number): string | undefined {
  if (!isOfGradient(statistic) || index < 0 || run.info.has_gradients[index]) return undefined;
  return run.steps[index] === 0
    ? "Step 0 is before training, so it has no gradient or update."
    : `No gradient was measured at step ${formatCount(run.steps[index])}.`;
}

/** The same at the cursor, where an earlier measurement's gradients stand in if there are any. */
export const whyAbsentNow = (run: Run, statistic: string) =>
  indexFor(run, statistic) < 0 ? whyAbsent(run, statistic, indexNow(run)) : undefined;

export const isAtCursor = (run: Run, index: number) =>
  cursorsOf([run]).includes(timesOf(run)[index]);

/** Sets the cursor or the zoom in the unit of the axis, and brings the other into that unit too. */
export function setTime(change: { time?: number | null; zoom?: Range | null }) {
  const { time, zoom } = {
    time: isHeld.value && state.time.value !== null ? cursor.value : state.time.value,
    zoom: isHeld.value && state.zoom.value ? visibleRange.value : state.zoom.value,
    ...change,
  };
  batch(() => {
    state.heldIn.value = unit.value === state.axis.value ? "" : unit.value;
    state.time.value = time;
    state.zoom.value = zoom;
  });
}

export function moveCursorTo(index: number) {
  const last = stops.value.length - 1;
  setTime({ time: index >= last ? null : stops.value[Math.max(0, index)] });
}

/** Moves by so many stops. In Steps, a cursor outside the zoom enters it at the near end instead. */
export function moveCursorBy(count: number) {
  const [from, to] = visibleRange.value;
  const isOutside = byEveryStep.value && (cursor.value < from || cursor.value > to);
  if (isOutside && Math.abs(count) === 1) moveCursorNear(cursor.value < from ? from : to);
  else moveCursorTo(cursorIndex.value + count);
}

export function moveCursorNear(time: number) {
  moveCursorTo(bisectCenter(stops.value, time));
}

export function moveCursorToStep(run: Run, step: number) {
  const time = timesOf(run)[bisectCenter(run.steps, step)];
  if (Number.isFinite(time)) moveCursorNear(time);
}

/** The run's last measurement at or before `time`; −1 if there is none. */
export function indexAt(run: Run, time: number): number {
  return timesOf(run).findLastIndex((t) => t <= time);
}

/** The run's measurement that is drawn closest to the pixel `x`; −1 if there is none. */
export function indexNear(run: Run, toPixel: (time: number) => number, x: number): number {
  let [best, least] = [-1, Infinity];
  timesOf(run).forEach((time, i) => {
    const distance = Math.abs(toPixel(time) - x);
    if (distance < least) [best, least] = [i, distance];
  });
  return best;
}

export function setAxis(axis: "step" | "epoch") {
  const held = isHeld.value ? state.heldIn.value || state.axis.value : unit.value;
  const isSet = state.time.value !== null || state.zoom.value !== null;
  batch(() => {
    state.heldIn.value = isSet && held !== axis ? held : "";
    state.axis.value = axis;
  });
}

export function formatTime(time: number): string {
  return byEpoch.value ? formatNumber(time, 4) : formatCount(time);
}

/** "Step 1,200 · epoch 3" */
export function describeMoment(run: Run, index: number): string {
  const epoch = run.epochs[index];
  const known = Number.isFinite(epoch) && run.epochs.some((e) => e > 0);
  return `Step ${formatCount(run.steps[index])}${known ? ` · epoch ${formatNumber(epoch)}` : ""}`;
}

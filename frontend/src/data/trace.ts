/** The trace of every step: the true loss, its marks, and the layers' gradients around them. */

import { batch, computed } from "@preact/signals";
import { median } from "d3-array";
import { type Range, state } from "../state";
import { type Mark, type Routes, type Trace, unpack } from "./api";
import { describe } from "./catalog";
import { type Run, toArray } from "./run";
import { runs } from "./runs";
import { byEveryStep, cursor, fullRange, indexNow, setTime, visibleRange } from "./time";

/** As many as a mark shows before its leap. */
const CALM_STEPS = 32;

const loggedLoss = (run: Run) =>
  ["logs/loss", ...run.info.statistics].find((name) => run.has(name) && /^logs\/.*loss/.test(name));

const lossIn = ({ steps, values, nonfinite }: Trace) => ({
  steps,
  values: toArray(values.loss),
  broken: nonfinite.loss,
  isTraced: true,
});

function tracedLoss(run: Run) {
  const trace = run.info.traced ? run.trace().data.value : undefined;
  const loss = trace && lossIn(trace);
  return loss?.broken.length || loss?.values.some(Number.isFinite) ? loss : undefined;
}

/** Each step's own loss; without a trace of it, what training logged at each measurement. */
export function lossOf(run: Run) {
  const name = loggedLoss(run) ?? "";
  return (
    tracedLoss(run) ?? {
      steps: run.info.steps,
      values: run.curves(name)[0]?.values ?? new Float64Array(),
      broken: run.brokenSteps(name),
      isTraced: false,
    }
  );
}

/** The loss at the cursor: NaN if there is none, and Infinity if it was not finite. */
export function lossNow(run: Run): number {
  const whole = lossOf(run);
  const isExact = byEveryStep.value && whole.isTraced;
  const step = isExact ? Math.min(cursor.value, whole.steps.at(-1) ?? 0) : run.steps[indexNow(run)];
  const isThinnedAway = isExact && step > whole.steps[0] && !whole.steps.includes(step);
  const near = isThinnedAway ? run.traceAround(step).data.value : undefined;
  const { steps, values, broken } = near ? lossIn(near) : whole;
  return broken.includes(step) ? Infinity : (values[steps.indexOf(step)] ?? NaN);
}

export function lossLabel(run: Run): string | undefined {
  const name = loggedLoss(run);
  return tracedLoss(run) ? "loss" : name && describe(name).label;
}

export const tracedRuns = computed(() => runs.value.filter(({ info }) => info.traced));

/** The subject of the Steps view. */
export const tracedRun = computed<Run | undefined>(
  () =>
    tracedRuns.value.find(({ name }) => name === state.run.value) ??
    tracedRuns.value.find(({ info }) => info.marks.length) ??
    tracedRuns.value[0],
);

/** The whole steps that lie inside the zoom of the Steps view. */
export function visibleSteps(): Range {
  const [from, to] = visibleRange.value;
  const first = Math.max(0, Math.floor(from));
  return [first, Math.max(first + 1, Math.ceil(to))];
}

/** Without a zoom no range is asked for, so that a live run's new steps arrive with its revision. */
export const askedSteps = () =>
  visibleRange.value === fullRange.value ? undefined : visibleSteps();

export function openMark(run: Run, { step, first, last }: Pick<Mark, "step" | "first" | "last">) {
  batch(() => {
    state.run.value = run.name;
    state.view.value = "steps";
    setTime({ time: step, zoom: [Math.min(first, last - 1), last] });
  });
}

/** Each layer's norms, with NaN where it had no gradient and Infinity where that was not finite. */
export function normsByLayer({ steps, series }: Routes["layer_norms"]) {
  return new Map(
    series.map(({ layer, values }) => [
      layer,
      Float64Array.from(unpack(values, steps.length), (value) =>
        value < 0 ? NaN : Number.isNaN(value) ? Infinity : value,
      ),
    ]),
  );
}

/** The steps before the leap that these norms were kept for, whatever of it the zoom shows. */
export function calmSteps(
  marks: Mark[],
  { steps, onset }: Routes["layer_norms"],
): Range | undefined {
  const mark = marks.find(({ first, last }) => last >= steps[0] && first <= (steps.at(-1) ?? -1));
  const step = mark?.step ?? onset ?? 0;
  const first = mark?.first ?? Math.max(1, step - CALM_STEPS);
  return first < step ? [first, step - 1] : undefined;
}

/** Divides each layer's norms by the median of its `calm` ones. */
export function overUsual(norms: Map<string, Float64Array>, calm: Map<string, Float64Array>) {
  return new Map(
    [...norms].map(([layer, own]) => {
      const usual =
        median(calm.get(layer)?.filter((norm) => norm > 0 && norm < Infinity) ?? []) ?? NaN;
      return [layer, own.map((norm) => (norm === Infinity || norm === 0 ? norm : norm / usual))];
    }),
  );
}

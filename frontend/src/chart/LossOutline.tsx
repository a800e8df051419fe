/** A run's loss as a sparkline, on a scale that all runs of a sweep share. */

import { ascending, max, median } from "d3-array";
import { scaleLinear, scaleLog } from "d3-scale";
import { line } from "d3-shape";
import type { Summary } from "../data/api";

const [WIDTH, HEIGHT, INSET] = [104, 30, 2];
/** One run that explodes would flatten all, so the scale ends at this multiple of a usual start. */
const CEILING = 3;
/** A run that is off by this factor from the middle one has no say in the scale. */
const FAR = 100;

const lowerMedian = (values: number[]) => values.toSorted(ascending)[(values.length - 1) >> 1];

/** The ends of the scale, and whether it is logarithmic. The report's `loss_scale` is the same. */
export function lossScale(losses: (number | null)[][]): [number, number, boolean] {
  const runs = losses.map((own) => own.filter((x) => x !== null)).filter((own) => own.length);
  if (!runs.length) return [1, 1, true];
  const [low, high] = [Math.min, Math.max].map((end) => end(...runs.map((own) => end(...own))));
  const positive = runs.filter((own) => Math.min(...own) > 0);
  if (2 * positive.length < runs.length) {
    const sizes = runs.map((own) => Math.max(Math.abs(own[0]), -Math.min(...own)));
    const reach = CEILING * (lowerMedian(sizes) || Infinity);
    return [Math.max(low, -reach), Math.min(high, reach), false];
  }
  const [starts, lows] = [positive.map((own) => own[0]), positive.map((own) => Math.min(...own))];
  const most = FAR * lowerMedian(starts);
  const start = median(starts.filter((each) => each <= most)) as number;
  const floor = Math.min(median(lows) as number, start) / FAR;
  return [Math.max(low, floor), Math.min(high, CEILING * start), true];
}

export function outlineScale(losses: Summary["loss"][]) {
  const [low, high, isLog] = lossScale(losses.map(({ values }) => values));
  const y = (isLog ? scaleLog() : scaleLinear()).domain([low, high]).range([HEIGHT - INSET, INSET]);
  return {
    x: scaleLinear([0, max(losses, ({ steps }) => steps.at(-1)) ?? 1], [INSET, WIDTH - INSET]),
    y: (value: number) => y(Math.min(Math.max(value, low), high)),
  };
}

type Props = Summary["loss"] & { scale: ReturnType<typeof outlineScale>; color: string };

export function LossOutline({ steps, values, scale: { x, y }, color }: Props) {
  const path = line<number | null>(
    (_, i) => x(steps[i]),
    (value) => y(value as number),
  )
    .defined((value) => value !== null)
    .digits(1);
  const broken = steps[values.indexOf(null)];
  return (
    <svg class="loss-outline" width={WIDTH} height={HEIGHT} aria-hidden="true">
      <path d={path(values) ?? ""} stroke={color} />
      {broken !== undefined && (
        <path class="broken" d={`M${x(broken) - 3} ${INSET}l6 6m0-6l-6 6`} />
      )}
    </svg>
  );
}

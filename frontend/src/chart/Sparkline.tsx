import { line } from "d3-shape";
import { useMemo } from "preact/hooks";
import type { Run } from "../data/run";
import { wantsLog } from "../data/statistics";
import { fullRange, timesOf } from "../data/time";
import { state } from "../state";
import { extent, isPositive, timeAxis, timeScale } from "./axes";
import { soloColor } from "./lines";

const [WIDTH, HEIGHT, INSET] = [56, 22, 2.5];

interface Props {
  run: Run;
  statistic: string;
  values?: Float64Array;
  /** The measurement that gets a dot. */
  index: number;
}

function layOut(run: Run, statistic: string, values: Float64Array) {
  const log = wantsLog(statistic, ...extent([values]));
  const lift = log ? Math.log : Number;
  const [low, high] = extent([values], log ? isPositive : undefined).map((end) => lift(end));
  const x = timeScale(timeAxis(fullRange.value), [INSET, WIDTH - INSET]);
  const share = (value: number) =>
    high > low ? Math.max(0, (lift(value) - low) / (high - low)) : value ? 0.5 : 0;
  const points = Array.from(timesOf(run), (time, i): [number, number] => [
    x(time),
    Number.isFinite(values[i]) ? HEIGHT - INSET - share(values[i]) * (HEIGHT - 2 * INSET) : NaN,
  ]);
  const defined = ([a, b]: [number, number]) => Number.isFinite(a + b);
  return { points, defined, path: line().digits(1).defined(defined)(points) ?? "" };
}

export function Sparkline({ run, statistic, values, index }: Props) {
  const drawn = useMemo(
    () => values && layOut(run, statistic, values),
    [run, statistic, values, fullRange.value, state.timeScale.value],
  );
  const dot = drawn?.points[index];
  return (
    <svg class="sparkline" width={WIDTH} height={HEIGHT} aria-hidden="true">
      {drawn && <path d={drawn.path} stroke={soloColor(run)} />}
      {dot && drawn.defined(dot) && <circle cx={dot[0]} cy={dot[1]} r="2.25" />}
    </svg>
  );
}

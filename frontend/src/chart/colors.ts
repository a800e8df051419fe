/** Maps a statistic's values onto a colour ramp, for the heat maps. */

import { describe, formatValue, wantsLog } from "../data/catalog";
import { theme } from "../theme";
import { extent, isSize } from "./axes";
import type { LegendItem } from "./Legend";
import type { Colors } from "./raster";

/** Two seeds differ by up to about this ratio, which should look faint. */
const LEAST_RATIO = 10;

/**
 * The ramp diverges from 1 for ratios, and from 0 for differences and values of both signs. Shares
 * run from 0 to 100%, unless the scale `isTight`.
 */
export function colorScale(
  name: string,
  arrays: Float64Array[],
  isTight = false,
): Colors & { legend: LegendItem[] } {
  const { label, unit, isRelative } = describe(name);
  let [low, high] = extent(arrays);
  const [isRatio, hasZero] = [unit === "×", low === 0];
  const isSigned = !isRatio && (isRelative || (low < 0 && high > 0));
  const isBlank = hasZero && high === 0 && !isSigned;
  const log = isRatio || (!isSigned && low >= 0 && wantsLog(name, low, high));
  // A gradient of exactly zero is another matter than a small one.
  const zero =
    hasZero && (log || isBlank) ? theme.value[isRatio ? "zeroRatio" : "zero"] : undefined;
  if (log) [low] = extent(arrays, isSize);
  if (isRatio) high = Math.max(LEAST_RATIO, high, 1 / low);
  else if (isSigned) high = unit === "%" && !isTight ? 1 : Math.max(-low, high) || 1;
  else if (unit === "%" && !isTight) [low, high] = [0, 1];
  if (isRatio || isSigned) low = isRatio ? 1 / high : -high;

  const lift = log ? Math.log : Number;
  const [start, length] = [lift(low), lift(high) - lift(low) || 1];
  const ramp = isRatio || isSigned ? theme.value.signed : theme.value.heat;
  const title = `${label}${["", "%", "×"].includes(unit) ? "" : ` (${unit})`}${log ? " (log scale)" : ""}`;
  const [from, to] = [low, high].map((end) => formatValue(name, end));
  return {
    zero,
    ramp,
    share: (value) => Math.min(1, Math.max(0, (lift(value) - start) / length)),
    legend: [
      ...(isBlank || !(low <= high) ? [] : [{ label: title, ramp, from, to }]),
      ...(zero ? [{ label: "Zero", color: zero, area: 1 }] : []),
    ],
  };
}

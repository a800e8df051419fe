/** How to name, explain and scale statistics and findings. The plugin's catalogs decide it all. */

import { computed } from "@preact/signals";
import { format } from "d3-format";
import { formatNumber } from "../format";
import type { Finding, Rule, Statistic } from "./api";
import { catalog, runs } from "./runs";

/** A run's own description wins, because a user's statistic may have the name of a built-in. */
const described = computed(() => {
  const own = runs.value.flatMap((run) => run.info.descriptions);
  return new Map([...(catalog.value?.statistics ?? []), ...own].map((each) => [each.name, each]));
});

const PLAIN = { on: "", group: "", about: "", unit: "", scale: "auto", fold: "range" } as const;

const RELATIVE = /^(.*) ([/-]) baseline$/s;

export function describe(name: string): Statistic {
  const known = described.value.get(name);
  const [, original, operator] = (!known && name.match(RELATIVE)) || [];
  if (!operator) return known ?? { ...PLAIN, name, label: name, listed: true };
  const own: Statistic = { ...describe(original), name, fold: "range", isRelative: true };
  return operator === "/"
    ? {
        ...own,
        label: `${own.label} ÷ baseline`,
        unit: "×",
        scale: "log",
        about: `${own.about} Shown as a ratio to the baseline.`,
      }
    : {
        ...own,
        label: `${own.label} − baseline`,
        about: `${own.about} Shown as the difference from the baseline.`,
      };
}

/** Names a statistic's ratio to the baseline; for means, shares and counts, its difference. */
export const relativeTo = (name: string) =>
  `${name} ${describe(name).scale === "linear" ? "-" : "/"} baseline`;

export const isOfGradient = (name: string) => ["gradient", "update"].includes(describe(name).on);

export const rules = computed(() => catalog.value?.rules ?? []);

export function ruleOf({ rule }: Pick<Finding, "rule">): Rule {
  const all = [...rules.value, ...(catalog.value?.hints ?? [])];
  return (
    all.find(({ name }) => name === rule) ?? { name: rule, title: rule, needs: [], picture: "" }
  );
}

const AXIS_LETTERS = 44;

/** Names the statistics on an axis if they fit, with their unit if they share one. */
export function axisLabel(...names: string[]): string {
  const all = names.map(describe);
  const labels = all.map(({ label }) => label).join(", ");
  const label = all.length === 1 || labels.length <= AXIS_LETTERS ? labels : "Value";
  const { unit } = all[0];
  return unit && unit !== "×" && all.every((each) => each.unit === unit)
    ? `${label} (${unit})`
    : label;
}

export function formatValue(name: string, value: number): string {
  const { unit, isRelative } = describe(name);
  if (unit === "×" && value >= 0) return `×${value === Infinity ? "∞" : formatNumber(value)}`;
  const text = unit === "%" && Number.isFinite(value) ? format(".3~p")(value) : formatNumber(value);
  return isRelative && value > 0 ? `+${text}` : text;
}

/** The statistics of the chosen runs, with the built-in ones first. */
export const statistics = computed(() => {
  const present = new Set(runs.value.flatMap((run) => run.info.statistics));
  const builtIn = catalog.value?.statistics.filter((each) => describe(each.name) === each) ?? [];
  const ordered = new Set([...builtIn.map(({ name }) => name), ...present]);
  return [...ordered].filter((name) => present.has(name) && describe(name).listed);
});

/** Leaves out the statistics that describe the whole model. */
export const layerStatistics = computed(() =>
  statistics.value.filter((name) => !["model", "logs"].includes(describe(name).on)),
);

/** Whether positive values from `low` to `high` read better on a log scale. */
export function wantsLog(name: string, low: number, high: number): boolean {
  const { scale } = describe(name);
  return high > 0 && (scale === "auto" ? low > 0 && high > 50 * low : scale === "log");
}

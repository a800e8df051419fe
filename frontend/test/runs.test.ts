import { deepEqual, equal } from "node:assert/strict";
import { beforeEach, test } from "node:test";
import { colorScale } from "../src/chart/colors";
import type { Finding } from "../src/data/api";
import { shownCurve, shownName, shownRuns } from "../src/data/baseline";
import { formatValue } from "../src/data/catalog";
import { layers } from "../src/data/layers";
import { chosenNames, missingNames, runColor, setBaseline, tickRuns } from "../src/data/runs";
import { entries, loadSummaries, settings } from "../src/data/sweep";
import { state } from "../src/state";
import { load } from "./plugin";

beforeEach(() => {
  state.baseline.value = "";
});

test("sizes are ratios to the baseline at the same time, and shares are differences", async () => {
  const [, run] = await load({
    a: { steps: [0, 10, 20, 30], values: { a: [0, 2, 4, NaN] } },
    b: { steps: [0, 10, 15, 25, 40], values: { a: [1, 1, 6, 1, 1] } },
  });
  setBaseline("a");
  deepEqual(shownRuns.value, [run]);
  const shown = (name: string) =>
    Array.from(shownCurve(run, layers.value[0], name)?.values ?? [], (value) =>
      formatValue(shownName(name), value),
    );
  deepEqual(shown("norm"), ["×∞", "×0.5", "×2", "–", "–"]);
  deepEqual(shown("dead"), ["+100%", "−100%", "+300%", "–", "–"]);
});

test("ratios diverge from 1, and a statistic that is 0 everywhere has zero's colour", async () => {
  await load({ a: {} });
  const { share } = colorScale("norm / baseline", [Float64Array.of(0.01, 2, Infinity)]);
  deepEqual(
    [0.01, 1, 10, Infinity].map((value) => share(value).toFixed(2)),
    ["0.00", "0.50", "0.75", "1.00"],
  );
  for (const name of ["norm", "snr", "dead"]) {
    deepEqual(
      colorScale(name, [Float64Array.of(0, NaN)]).legend.map(({ label }) => label),
      ["Zero"],
    );
  }
});

test("a run that is gone is named, and no other stands in for it", async () => {
  await load({ a: {}, b: {}, c: {} });
  state.runs.value = ["gone"];
  deepEqual([chosenNames.value, missingNames.value], [[], ["gone"]]);
  tickRuns(["a", "b"], true);
  tickRuns(["b", "c"], false);
  deepEqual([chosenNames.value, missingNames.value], [["a"], []]);
});

test("runs have colours of their own, and keep them when another appears", async () => {
  const names = Array.from({ length: 50 }, (_, i) => `run${i}`);
  await load(Object.fromEntries(names.map((name) => [name, {}])));
  const colors = names.map(runColor);
  equal(new Set(colors).size, 50);
  await load({ first: {}, run7: {} });
  equal(runColor("run7"), colors[7]);
});

test("a verdict names the gravest finding, and never calls an unread run fine", async () => {
  const finding = (severity: string, step: number) =>
    ({ rule: "dead_units", layer: "x", severity, step }) as Finding;
  const set = (rate: number) => [
    { label: "Rate", value: rate },
    { label: "Batch", value: 32 },
  ];
  await load({
    a: { summary: { settings: set(1), findings: [finding("warning", 1), finding("error", 2000)] } },
    b: { summary: { settings: set(2) } },
    c: { summary: { measurements: 0 } },
    d: { summary: { settings: set(2), notices: ["Skipped 1."] } },
    e: { summary: { settings: set(2), flaw: "is damaged" } },
  });
  await loadSummaries();
  deepEqual(
    entries.value.map(({ verdict }) => verdict?.icon),
    ["error", "ok", "info", "info", "warning"],
  );
  equal(entries.value[4].verdict?.text, "The log is damaged");
  equal(entries.value[0].verdict?.detail, "x, step 2,000, and 1 more");
  deepEqual(settings.value, { varied: ["Rate", "depth"], shared: [["Batch", 32]] });
});

import { deepEqual, equal, match, ok } from "node:assert/strict";
import { test } from "node:test";
import scales from "../../tests/fixtures/loss_scales.json";
import { abbreviated } from "../src/abbreviate";
import { lossScale, outlineScale } from "../src/chart/LossOutline";
import { serverError } from "../src/data/api";
import { reload, runNames, runs } from "../src/data/runs";
import { entries, formatSetting, loadSummaries, runMatcher } from "../src/data/sweep";
import { state } from "../src/state";
import { load } from "./plugin";

const labels = (names: string[], letters: number) =>
  names.map((name) => abbreviated(name, names, (text) => text.length <= letters));

test("long names keep the words in which they differ, wherever those stand", () => {
  const sweep = ["wd=0.05_lr=1e-3", "wd=0.01_lr=1e-3", "wd=0.01_lr=3e-4"].map(
    (middle) => `imagenet-resnet50_warmup=500_${middle}_augment=randaug/train`,
  );
  deepEqual(labels(sweep, 18), ["…_wd=0.05_lr=1e-3…", "…_wd=0.01_lr=1e-3…", "…_wd=0.01_lr=3e-4…"]);
  const launched = ["142501-train-9f3a1c", "142501-train-7b3a1c", "152501-train-9f3a1c"].flatMap(
    (middle) => ["", "-run2", "-run10"].map((end) => `20260131-${middle}${end}`),
  );
  const unbroken = ["7", "8"].map((seed) => `${"Long".repeat(9)}123456${seed}${"Name".repeat(9)}`);
  const swapped = ["1_b_2", "2_b_1"].map((middle) => `a_very_long_start_a_${middle}_and_its_end`);
  const all = [...sweep, ...launched, ...unbroken, ...swapped];
  const shown = labels(all, 30);
  equal(new Set(shown).size, all.length);
  ok(shown.every((label) => label.length <= 30));
  deepEqual(labels(["short", "names"], 30), ["short", "names"]);
});

test("names are in the order of the numbers in them", async () => {
  const names = "lr=1e-05 lr=3e-4 lr=1e-3 lr0.01 lr=0.05 lr=0.1 run run2 run10 v1.2.9 v1.2.10";
  await load(
    Object.fromEntries(
      names
        .split(" ")
        .sort()
        .map((name) => [name, {}]),
    ),
  );
  equal(runNames.value?.join(" "), names);
});

const set = (values: Record<string, number | string>) => ({
  summary: { settings: Object.entries(values).map(([label, value]) => ({ label, value })) },
});

test("settings that differ read differently, and a filter finds what was typed", async () => {
  await load({
    p: set({ "Peak rate": 0.0003, Optimizer: "Adam", seed: 1234567, lr: 1, min_lr: 100 }),
    q: set({ "Peak rate": 0.0001, Optimizer: "AdamW", seed: 1234568, lr: 100, min_lr: 1 }),
    r: set({ "Peak rate": 0.00010001, Optimizer: "SGD (nesterov)", wd: Math.fround(0.1) }),
    "seed=5": {},
  });
  await loadSummaries();
  deepEqual(
    [0.0003, 0.0001, 0.00010001].map((rate) => formatSetting("Peak rate", rate)),
    ["3e-4", "1e-4", "1.0001e-4"],
  );
  const expected = {
    "Peak rate=3e-4": "p",
    "peak rate = 0.0003": "p",
    "rate=1e-4": "q",
    "1.0001e-4": "r",
    "Optimizer=Adam": "p",
    "Optimizer=adam.*": "p q",
    "Optimizer=SGD (nesterov)": "r",
    "Optimizer=": "p q r",
    Adam: "p q",
    "seed=1,234,568": "q",
    "seed=123456": "",
    "seed=5": "seed=5",
    "lr=1.0": "p",
    "wd=0.1": "r",
  };
  for (const [filter, names] of Object.entries(expected)) {
    const found = entries.value.filter(runMatcher(filter)).map(({ name }) => name);
    equal(found.join(" "), names, filter);
  }
});

test("what was loaded outlasts a server that stops, and then starts with no run read", async () => {
  const [run] = await load({ a: { values: { a: [1, 2, 3] } }, b: {} });
  await loadSummaries();
  const serve = globalThis.fetch;
  const outages: (typeof fetch)[] = [
    () => Promise.reject(new TypeError("Failed to fetch")),
    async () => new Response("Bad Gateway", { status: 502 }),
    async (address) =>
      `${address}`.startsWith("runs") ? Response.json([]) : new Response("", { status: 404 }),
  ];
  for (const outage of outages) {
    globalThis.fetch = outage;
    await loadSummaries();
    await reload();
    state.view.value = "layer";
    await run.table("norm").settled;
    state.view.value = "overview";
    match(serverError.value, /did not answer|has not read all runs/);
    deepEqual(
      entries.value.map(({ verdict }) => verdict?.text),
      ["No findings", "No findings"],
    );
    deepEqual([...runs.value[0].curves("norm", "a")[0].values], [1, 2, 3]);
  }
  globalThis.fetch = serve;
  await reload();
  deepEqual([serverError.value, runs.value[0].failed], ["", false]);
});

test("no single run flattens the others' sparklines", () => {
  for (const [name, { losses, scale }] of Object.entries(scales))
    deepEqual(lossScale(losses), scale, name);
  const { y } = outlineScale([[4, 2], [-9]].map((values) => ({ steps: [1, 2], values })));
  deepEqual([y(4), y(-9)], [2, 28]);
});

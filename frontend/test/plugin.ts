/** A stand-in for the plugin's routes. The tests load runs through it as the dashboard does. */

import type { Routes, RunInfo, Statistic, Summary, TensorInfo } from "../src/data/api";
import { reload, runs } from "../src/data/runs";
import { state } from "../src/state";

export function statistic(name: string, fields: Partial<Statistic> = {}): Statistic {
  const usual = { on: "weight", group: "Weights", label: name.toUpperCase(), about: "", unit: "" };
  return { name, ...usual, scale: "auto", fold: "range", listed: true, ...fields };
}

const CATALOG: Routes["catalog"] = {
  statistics: [
    statistic("norm"),
    statistic("dead", { unit: "%", scale: "linear", fold: "max" }),
    statistic("snr", { on: "gradient", scale: "log" }),
    statistic("flag", { listed: false }),
    statistic("rate", { on: "model" }),
  ],
  rules: [{ name: "dead_units", title: "Dead units", needs: ["dead"], picture: "layer" }],
  hints: [],
};

export function weight(layer: string, is_kernel = true): TensorInfo {
  return { layer, name: "w", role: "weight", shape: [4, 4], trainable: true, is_kernel };
}

export interface FakeRun extends Partial<RunInfo> {
  /** Each is a Dense layer with one kernel, unless `layers` or `tensors` says otherwise. */
  names?: string[];
  /** By layer, the values of every statistic. */
  values?: Record<string, number[]>;
  summary?: Partial<Summary>;
}

const HEALTHY = {
  measurements: 3,
  step: 20,
  findings: [],
  notices: [],
  flaw: "",
  not_checked: [],
  metrics: [],
  settings: [],
};

let revision = 0;

function describeRun({ names = ["a"], ...fields }: FakeRun): RunInfo {
  return {
    revision: String(revision),
    traced: null,
    marks: [],
    steps: [0, 10, 20],
    epochs: [0, 1, 2],
    fractional_epochs: [0, 1, 2],
    batch_sizes: [],
    has_gradients: [false, true, true],
    without_gradient: [],
    layers: names.map((name) => ({ name, key: name, kind: "Dense", activation: "" })),
    tensors: names.map((name) => weight(name)),
    statistics: ["norm", "dead"],
    descriptions: [],
    framework: "keras",
    estimators: [],
    fixed_weights: false,
    noise_floor: [],
    diffusion: [],
    nonfinite_logs: {},
    notes: [],
    notices: [],
    flaw: "",
    not_checked: [],
    ...fields,
  };
}

function series(run: FakeRun): Routes["series"] {
  return {
    steps: describeRun(run).steps,
    series: Object.entries(run.values ?? {}).map(([layer, values]) => ({
      layer,
      tensor: "w",
      values: Buffer.from(Float32Array.from(values).buffer).toString("base64"),
    })),
  };
}

/** Serves these runs, ticks them all, and returns them once their numbers have arrived. */
export async function load(served: Record<string, FakeRun>) {
  revision++;
  globalThis.fetch = async (address) => {
    const [route, query] = String(address).split("?");
    const run = served[new URLSearchParams(query).get("run") ?? ""];
    if (route === "catalog") return Response.json(CATALOG);
    if (route === "runs") return Response.json(Object.keys(served));
    if (route === "hparams") return Response.json({ a: { depth: 2 } });
    if (route === "summary") return Response.json({ ...HEALTHY, ...run.summary });
    return Response.json(route === "run" ? describeRun(run) : series(run));
  };
  state.runs.value = Object.keys(served);
  await reload();
  const tables = runs.value.flatMap((run) => run.info.statistics.map((name) => run.table(name)));
  await Promise.all(tables.map(({ settled }) => settled));
  return runs.value;
}

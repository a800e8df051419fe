/** The routes and their answers, as docs/routes.md describes them. */

import { signal } from "@preact/signals";

export interface LayerInfo {
  name: string;
  /** What matches it between runs: its name, without any numbers that Keras gave out. */
  key: string;
  kind: string;
  activation: string;
}

export interface TensorInfo {
  layer: string;
  name: string;
  role: "weight" | "activation" | "run";
  shape: number[];
  trainable: boolean;
  is_kernel: boolean;
}

export interface Statistic {
  name: string;
  on: string;
  group: string;
  label: string;
  about: string;
  /** A statistic in "%" arrives as a fraction. */
  unit: string;
  scale: "log" | "linear" | "auto";
  /** With "max", a block of layers shows only its greatest value, and otherwise its least too. */
  fold: "range" | "max";
  listed: boolean;
  /** The dashboard has derived it from the baseline. */
  isRelative?: boolean;
}

export interface Rule {
  name: string;
  title: string;
  needs: string[];
  picture: string;
}

export interface Series<Values = (number | null)[]> {
  layer: string;
  tensor: string;
  values: Values;
}

/** A step that deserves a look, with the range that shows it. `kind` names a rule. */
export interface Mark {
  kind: "spike" | "diverged" | "nonfinite";
  step: number;
  first: number;
  last: number;
  /** Sentences on what happened, and on what that points to. */
  about: string;
}

export type Traced = "loss" | "grad_global_norm" | "learning_rate";

export interface Trace {
  /** The steps in the range, before thinning. */
  count: number;
  steps: number[];
  epochs: number[];
  batches: number[];
  values: Record<Traced, (number | null)[]>;
  nonfinite: Record<Traced, number[]>;
}

export interface RunInfo {
  revision: string;
  traced: [first: number, last: number] | null;
  marks: Mark[];
  steps: number[];
  epochs: number[];
  fractional_epochs: (number | null)[];
  batch_sizes: (number | null)[];
  has_gradients: boolean[];
  without_gradient: string[];
  layers: LayerInfo[];
  tensors: TensorInfo[];
  statistics: string[];
  descriptions: Statistic[];
  framework: string;
  estimators: string[];
  fixed_weights: boolean;
  noise_floor: Series[];
  diffusion: { layer: string; tensor: string; step: number }[];
  nonfinite_logs: Record<string, number[] | undefined>;
  notes: string[];
  notices: string[];
  /** It completes "The log ...", and is empty if nothing is lost. */
  flaw: string;
  not_checked: string[];
}

export interface Finding {
  rule: string;
  layer: string;
  step: number;
  severity: "error" | "warning" | "hint";
  evidence: string;
  advice: string;
  tensor: string;
  statistic: string;
  /** The layer's class. */
  kind: string;
  /** The line to change, such as "train.py:41"; empty if it is unknown. */
  source: string;
  /** "layer", "curves", "steps" or a part of the task. It is empty if there is nothing to draw. */
  picture: string;
}

export interface Check {
  rule: string;
  is_hint: boolean;
  state: "found" | "explained" | "not checked" | "clear";
  /** Why it was not checked, or which trouble explains it. */
  reason: string;
  findings: Finding[];
}

export type Tone = "measured" | "validation" | "reference" | "fault";

export interface TaskRow {
  label: string;
  text: string;
  tone: Tone;
  value: number | null;
  std: number | null;
  /** An end is `null` where the range is open. */
  range: [low: number | null, high: number | null] | null;
}

interface TaskAxes {
  axis: string;
  caption: string;
  levels: { label: string; value: number }[];
}

export interface TaskRows extends TaskAxes {
  mark: "bar" | "range" | "dot";
  rows: TaskRow[];
  unit: "" | "share" | "count";
  includes: number[];
}

export interface TaskLines extends TaskAxes {
  mark: "line";
  lines: { label: string; steps: number[]; values: (number | null)[]; tone: Tone }[];
  is_log: boolean;
}

export type TaskChart = TaskRows | TaskLines;

export interface TaskPart {
  name: string;
  section: string;
  title: string;
  reading: string;
  charts: TaskChart[];
  /** Where there is no chart, they say why. */
  notes: string[];
}

export interface Summary {
  measurements: number;
  step: number;
  findings: Finding[];
  notices: string[];
  /** It completes "The log ...", and is empty if nothing is lost. */
  flaw: string;
  not_checked: string[];
  loss: { steps: number[]; values: (number | null)[] };
  metrics: { name: string; final: number | null; best: number | null; goal: "min" | "max" | "" }[];
  settings: { label: string; value: number | string }[];
}

export interface Difference {
  kind: string;
  layer: string;
  tensor: string;
  statistic: string;
  step: number;
  words: [what: string, base: string, other: string];
}

export type Bucket = [left: number, right: number, count: number];

export interface Distribution {
  kind: "weight" | "gradient" | "activation";
  tensor: string;
  steps: number[];
  values: number[][];
  buckets: Bucket[][];
}

export interface Routes {
  catalog: { statistics: Statistic[]; rules: Rule[]; hints: Rule[] };
  runs: string[];
  /** TensorBoard's own routes. */
  "../../runs": string[];
  "../../environment": { data_location: string };
  run: RunInfo;
  /** With `encoding=base64`. */
  series: { steps: number[]; series: Series<string>[] };
  trace: Trace;
  layer_norms: {
    count: number;
    onset: number | null;
    steps: number[];
    series: { layer: string; values: string }[];
  };
  findings: Finding[];
  checklist: Check[];
  task: TaskPart[];
  /** Without `series`, the finding cites its own statistic. */
  cited: Routes["series"] & {
    label: string;
    about: string;
    threshold: number;
    scale: "log" | "linear";
  };
  summary: Summary;
  hparams: Record<string, Record<string, number | string>>;
  compare: { steps: [number, number] | null; obstacle: string; differences: Difference[] };
  distributions: { distributions: Distribution[] };
}

/** For browsers that lack `Uint8Array.fromBase64`, which is many times quicker. */
function fromBase64(text: string): Uint8Array {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return bytes;
}

/** Reads `count` floats of 32 or 64 bits from base64. */
export function unpack(text: string, count: number): Float32Array | Float64Array {
  const bytes = ((Uint8Array as { fromBase64?: typeof fromBase64 }).fromBase64 ?? fromBase64)(text);
  return bytes.length === 4 * count
    ? new Float32Array(bytes.buffer, 0, count)
    : new Float64Array(bytes.buffer, 0, count);
}

/** Why the numbers on the screen cannot be brought up to date. It is empty while they can. */
export const serverError = signal("");

/** What a proxy answers for a server that has stopped. */
const GATEWAY_ERRORS = [502, 503];

/** Rejects with an error whose message is a sentence for the user. */
export async function get<R extends keyof Routes>(
  route: R,
  query: Record<string, string> = {},
): Promise<Routes[R]> {
  // A relative address, so that it holds under --path_prefix.
  const response = await fetch(`${route}?${new URLSearchParams(query)}`).catch(() => undefined);
  if (!response || GATEWAY_ERRORS.includes(response.status)) {
    serverError.value = "TensorBoard did not answer. Check that it is still running.";
    throw new Error(serverError.peek());
  }
  if (response.ok) return response.json();
  throw new Error(
    response.status < 500
      ? await response.text()
      : `TensorBoard answered with error ${response.status}. Its terminal shows the cause.`,
  );
}

/** One revision of a run. Its numbers are fetched on first use, and never change. */

import { computed, signal } from "@preact/signals";
import { type Range, state } from "../state";
import { type Finding, get, type Routes, type RunInfo, type TensorInfo, unpack } from "./api";

export class Resource<T> {
  readonly data = signal<T | undefined>(undefined);
  readonly error = signal("");
  readonly settled: Promise<void>;

  constructor(request: Promise<T>) {
    this.settled = request.then(
      (data) => {
        this.data.value = data;
      },
      (error: Error) => {
        this.error.value = error.message;
      },
    );
  }
}

/** One tensor's values, one for each of the run's steps, with NaN where absent. */
export interface Curve {
  tensor: TensorInfo;
  values: Float64Array;
}

/** One statistic, by layer name. The run as a whole is the layer "". */
export type Table = Map<string, Curve[]>;

export const toArray = (values: (number | null)[]) => Float64Array.from(values, (v) => v ?? NaN);
export const sizeOf = (tensor: TensorInfo) => Math.abs(tensor.shape.reduce((a, b) => a * b, 1));

/** Asks a run for one of its resources. */
type Need = (run: Run) => Resource<unknown>;

/** Otherwise each layer is shown by its largest tensor, and half of the numbers can stay behind. */
const needsAllTensors = computed(() => state.view.value === "layer" || !!state.tensor.value);

/** The trace route sends so many steps without thinning them. */
const STRETCH = 1000;

const NO_TABLE = new Resource<Table>(Promise.resolve(new Map()));

function aligned(sent: Float32Array | Float64Array, columns: number[]): Float64Array {
  const values = new Float64Array(columns.length);
  for (let i = 0; i < values.length; i++) {
    values[i] = Number.isFinite(sent[columns[i]]) ? sent[columns[i]] : NaN;
  }
  return values;
}

export class Run {
  readonly steps: Float64Array;
  readonly epochs: Float64Array;
  private readonly tensors = new Map<string, TensorInfo[]>();
  private readonly resources = new Map<string, Resource<unknown>>();
  private readonly used = new Map<string, Need>();

  constructor(
    readonly name: string,
    readonly info: RunInfo,
  ) {
    this.steps = toArray(info.steps);
    this.epochs = toArray(info.fractional_epochs);
    for (const tensor of info.tensors) {
      this.tensors.set(tensor.layer, [...this.tensorsOf(tensor.layer), tensor]);
    }
  }

  tensorsOf(layer: string): TensorInfo[] {
    return this.tensors.get(layer) ?? [];
  }

  has(statistic: string): boolean {
    return this.info.statistics.includes(statistic);
  }

  table(statistic: string): Resource<Table> {
    if (!this.has(statistic)) return NO_TABLE;
    const hasAll = !!this.resources.get(`table ${statistic} all`)?.data.peek();
    const tensors = needsAllTensors.value || hasAll ? "all" : "largest";
    const query = { run: this.name, statistic, tensors, encoding: "base64" };
    return this.resource(
      `table ${statistic} ${tensors}`,
      (run) => run.table(statistic),
      async () => this.toTable(await get("series", query)),
      `table ${statistic}`,
    );
  }

  findings(): Resource<Routes["findings"]> {
    return this.resource(
      "findings",
      (run) => run.findings(),
      () => get("findings", { run: this.name }),
    );
  }

  checklist(): Resource<Routes["checklist"]> {
    return this.resource(
      "checklist",
      (run) => run.checklist(),
      () => get("checklist", { run: this.name }),
    );
  }

  task(): Resource<Routes["task"]> {
    return this.resource(
      "task",
      (run) => run.task(),
      () => get("task", { run: this.name }),
    );
  }

  /** The curves of what a finding cites. There are none if that is its own statistic. */
  cited({ rule, layer }: Finding) {
    const request = async () => {
      const answer = await get("cited", { run: this.name, rule, layer });
      return { ...answer, table: answer.series.length ? this.toTable(answer) : undefined };
    };
    // Another revision may not have this finding.
    return this.resource(`cited ${rule} ${layer}`, () => NO_TABLE, request);
  }

  differences(base: Run): Resource<Routes["compare"]> {
    return this.resource(
      `compare ${base.name} ${base.info.revision}`,
      (run) => run.differences(base),
      () => get("compare", { base: base.name, run: this.name }),
      "compare",
    );
  }

  /** The whole trace, or these steps of it. */
  trace(steps?: Range): Resource<Routes["trace"]> {
    const need: Need = (run) => run.trace(steps);
    return this.resource(
      `trace ${steps}`,
      need,
      () => get("trace", this.query(steps)),
      steps && "trace",
    );
  }

  /** Every step of the stretch that holds this one, where the whole trace comes thinned. */
  traceAround(step: number): Resource<Routes["trace"]> {
    const first = step - (step % STRETCH);
    const steps: Range = [first, first + STRETCH - 1];
    const need: Need = (run) => run.traceAround(step);
    return this.resource(`trace ${steps}`, need, () => get("trace", this.query(steps)), "around");
  }

  layerNorms(steps?: Range, slot = "norms"): Resource<Routes["layer_norms"]> {
    const need: Need = (run) => run.layerNorms(steps, slot);
    return this.resource(`norms ${steps}`, need, () => get("layer_norms", this.query(steps)), slot);
  }

  distributions(layer: string): Resource<Routes["distributions"]> {
    return this.resource(
      `distributions ${layer}`,
      (run) => run.distributions(layer),
      async () =>
        this.tensors.has(layer)
          ? get("distributions", { run: this.name, layer })
          : { distributions: [] },
    );
  }

  /** Empty until the statistic has arrived. */
  curves(statistic: string, layer = ""): Curve[] {
    return this.table(statistic).data.value?.get(layer) ?? [];
  }

  /** The steps at which one of training's logs was NaN or infinite. */
  brokenSteps(statistic = ""): number[] {
    return (statistic.startsWith("logs/") && this.info.nonfinite_logs[statistic]) || [];
  }

  get failed(): boolean {
    return [...this.resources.values()].some((resource) => resource.error.peek());
  }

  /** Fetches what the views took from `other`, so that this run can appear with no flicker. */
  async catchUpWith(other: Run) {
    await Promise.all([...other.used.values()].map((need) => need(this).settled));
    this.used.clear();
  }

  private query(steps?: Range): Record<string, string> {
    return { run: this.name, ...(steps && { first: `${steps[0]}`, last: `${steps[1]}` }) };
  }

  /** Of the resources that share a `slot`, a new revision fetches only the one used last. */
  private resource<T>(key: string, need: Need, request: () => Promise<T>, slot = key): Resource<T> {
    if (!this.resources.has(key)) this.resources.set(key, new Resource(request()));
    this.used.set(slot, need);
    return this.resources.get(key) as Resource<T>;
  }

  private toTable(answer: Routes["series"]): Table {
    // Training may have added steps since this revision was described.
    const column = new Map(answer.steps.map((step, i) => [step, i]));
    const columns = this.info.steps.map((step) => column.get(step) ?? -1);
    const table: Table = new Map();
    for (const series of answer.series) {
      const tensor = this.tensorsOf(series.layer).find(({ name }) => name === series.tensor);
      if (!tensor) continue;
      // A page of the table needs few of its rows, so the others are never unpacked.
      let values: Float64Array | undefined;
      const curve = {
        tensor,
        get values() {
          values ??= aligned(unpack(series.values, answer.steps.length), columns);
          return values;
        },
      };
      table.set(series.layer, [...(table.get(series.layer) ?? []), curve]);
    }
    return table;
  }
}

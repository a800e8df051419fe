/** Which runs there are, which are chosen, and keeping those up to date. */

import { batch, computed, effect, signal, untracked } from "@preact/signals";
import { listed, plural } from "../format";
import { byName } from "../sorting";
import { defaultRuns, openOn, showWholeRun, state, toggled } from "../state";
import { nthRunColor } from "../theme";
import { get, type Routes, serverError } from "./api";
import { Run } from "./run";

const MOST_RUNS_BY_DEFAULT = 3;
const TABLE_ABOVE = 2;
const AT_ONCE = 3;
const PUBLISH_MS = 4000;
const RETRY_MS = 3000;
/** A TensorBoard that has started again gets so many tries in which to read its logs. */
const TRIES_AFTER_RESTART = 10;

/** Undefined until TensorBoard has answered. */
export const runNames = signal<string[] | undefined>(undefined);
/** The built-in statistics and the rules. They arrive before the names of the runs do. */
export const catalog = signal<Routes["catalog"] | undefined>(undefined);
export const runErrors = signal(new Map<string, string>());

/** Says what TensorBoard did find, while it has found no records. */
export const emptyReason = signal("");

/** Counts the times that TensorBoard has listed its runs. */
export const reloads = signal(0);

const loaded = signal(new Map<string, Run>());

const wantedNames = computed(() => [
  ...(state.runs.value ?? defaultRuns.value ?? []),
  ...(state.baseline.value ? [state.baseline.value] : []),
]);

/** The baseline is always among them. */
export const chosenNames = computed(() =>
  (runNames.value ?? []).filter((name) => wantedNames.value.includes(name)),
);

/** A link may name runs that are gone. */
export const missingNames = computed(() =>
  [...new Set(wantedNames.value)].filter((name) => !runNames.value?.includes(name)),
);

export function tickRuns(names: string[], isTicked: boolean) {
  batch(() => {
    state.runs.value = toggled(chosenNames.value, names, isTicked);
    if (!isTicked && names.includes(state.run.value)) showWholeRun();
    const isDropped = !isTicked && names.includes(state.baseline.value);
    if (isDropped || missingNames.value.length) state.baseline.value = "";
  });
}

export function setBaseline(name: string) {
  batch(() => {
    tickRuns(name ? [name] : [], true);
    state.baseline.value = name;
    state.values.value = "relative";
  });
}

export const chosenRuns = computed(() =>
  chosenNames.value.flatMap((name) => loaded.value.get(name) ?? []),
);

/** The runs that the views draw. */
export const runs = computed(() => chosenRuns.value.filter((run) => run.steps.length));

export const pendingNames = computed(() =>
  chosenNames.value.filter((name) => !loaded.value.has(name) && !runErrors.value.has(name)),
);

/** The writer's own sentences on what is absent, and which setting brings it back. */
export function runNotes(): string[] {
  const all = runs.value;
  return [...new Set(all.flatMap(({ info }) => info.notes))].map((note) => {
    const names = all.filter(({ info }) => info.notes.includes(note)).map(({ name }) => name);
    return names.length === all.length ? note : `${listed(names)}: ${note}`;
  });
}

const colorIndex = new Map<string, number>();

/** A run keeps its colour when others appear. */
export function runColor(name: string): string {
  return nthRunColor(colorIndex.get(name) ?? 0);
}

let triesLeft = 0;

export async function reload() {
  if (serverError.peek() && !triesLeft) triesLeft = TRIES_AFTER_RESTART;
  try {
    const [oldestFirst, declared] = await Promise.all([
      get("runs"),
      catalog.peek() ?? get("catalog"),
    ]);
    catalog.value = declared;
    if (triesLeft && --triesLeft && runNames.peek()?.some((name) => !oldestFirst.includes(name))) {
      serverError.value = "TensorBoard is back, and has not read all runs yet.";
      return;
    }
    if (!oldestFirst.length) emptyReason.value = await whyEmpty();
    const names = oldestFirst.toSorted(byName);
    for (const name of oldestFirst)
      if (!colorIndex.has(name)) colorIndex.set(name, colorIndex.size);
    batch(() => {
      serverError.value = "";
      reloads.value++;
      if (!runNames.value && names.length > TABLE_ABOVE) openOn("runs");
      if (JSON.stringify(names) === JSON.stringify(runNames.value)) return;
      if (names.length <= MOST_RUNS_BY_DEFAULT) defaultRuns.value = names.length ? names : null;
      else if (!defaultRuns.value?.some((name) => names.includes(name))) {
        defaultRuns.value = oldestFirst.slice(-1);
      }
      runNames.value = names;
    });
  } catch (error) {
    serverError.value = (error as Error).message;
    triesLeft = 0;
    return;
  }
  await Promise.all(chosenNames.value.map(refresh));
}

async function whyEmpty(): Promise<string> {
  const [others, { data_location: logdir }] = await Promise.all([
    get("../../runs"),
    get("../../environment"),
  ]);
  return others.length
    ? `${logdir} holds ${plural(others.length, "run")} of TensorBoard logs, but no Layer Stats records.`
    : `${logdir} holds no event files, or does not exist.`;
}

export function startLoading() {
  let before: string[] = [];
  effect(() => {
    const added = chosenNames.value.filter((name) => !before.includes(name));
    before = chosenNames.value;
    untracked(() => added.map(refresh));
  });
  reload().then(recover);
}

/** Keeps asking while TensorBoard is away, and for a while after. */
async function recover() {
  if (serverError.peek() || triesLeft) await reload();
  setTimeout(recover, RETRY_MS);
}

const waiting = new Set<string>();
const arrived = new Map<string, Run>();
let working: Promise<void> | undefined;
let publishedAt = -Infinity;

function refresh(name: string): Promise<void> {
  waiting.add(name);
  working ??= Promise.resolve().then(fetchWaiting);
  return working;
}

/** The first run comes alone, as TensorBoard decodes on one core and its chart should not wait. */
async function fetchWaiting() {
  const fetchNext = async () => {
    const [name] = waiting;
    waiting.delete(name);
    if (chosenNames.value.includes(name)) await fetchRun(name);
    // Every chart is drawn again for a new run, so runs appear in bunches.
    if (Date.now() - publishedAt > PUBLISH_MS || !loaded.value.size) publish();
  };
  while (waiting.size) {
    await fetchNext();
    const work = async () => {
      while (waiting.size) await fetchNext();
    };
    await Promise.all(Array.from({ length: AT_ONCE }, work));
  }
  publish();
  working = undefined;
}

function publish() {
  if (!arrived.size) return;
  publishedAt = Date.now();
  loaded.value = new Map([...loaded.value, ...arrived]);
  arrived.clear();
}

async function fetchRun(name: string) {
  try {
    const info = await get("run", { run: name });
    const older = loaded.value.get(name);
    if (older?.info.revision !== info.revision || older.failed) {
      const run = new Run(name, info);
      const model = older ?? runs.value[0];
      if (model) await run.catchUpWith(model);
      else if (state.view.value === "overview")
        await run.table(state.heat.value || "grad_norm").settled;
      if (!(older && run.failed && serverError.peek())) arrived.set(name, run);
    }
    if (runErrors.value.has(name)) {
      runErrors.value = new Map([...runErrors.value].filter(([other]) => other !== name));
    }
  } catch (error) {
    if (serverError.peek() && loaded.value.has(name)) return;
    runErrors.value = new Map(runErrors.value).set(name, (error as Error).message);
  }
}

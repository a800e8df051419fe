/** Which runs there are, which are chosen, and keeping those up to date. */

import { batch, computed, effect, signal, untracked } from "@preact/signals";
import { state } from "../state";
import { theme } from "../theme";
import { get } from "./api";
import { Run } from "./run";

const MOST_RUNS_BY_DEFAULT = 3;

/** Undefined until TensorBoard has answered. */
export const runNames = signal<string[] | undefined>(undefined);
export const listError = signal("");
export const runErrors = signal(new Map<string, string>());

const defaultNames = signal<string[]>([]);
const loaded = signal(new Map<string, Run>());
const queued = new Set<string>();
let queue = Promise.resolve();

export const chosenNames = computed(() => {
  const names = runNames.value ?? [];
  const wanted = state.runs.value;
  const chosen = names.filter((name) => wanted?.includes(name));
  // A link may name runs that are gone.
  if (chosen.length || wanted?.length === 0) return chosen;
  return names.filter((name) => defaultNames.value.includes(name));
});

export const chosenRuns = computed(() =>
  chosenNames.value.flatMap((name) => loaded.value.get(name) ?? []),
);

/** The runs that the views draw. */
export const runs = computed(() => chosenRuns.value.filter((run) => run.steps.length));

export const pendingNames = computed(() =>
  chosenNames.value.filter((name) => !loaded.value.has(name) && !runErrors.value.has(name)),
);

const colorIndex = new Map<string, number>();

/** A run keeps its colour when others appear. */
export function runColor(name: string): string {
  const colors = theme.value.runs;
  return colors[(colorIndex.get(name) ?? 0) % colors.length];
}

export async function reload() {
  try {
    const names = await get("runs");
    names.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
    for (const name of names) if (!colorIndex.has(name)) colorIndex.set(name, colorIndex.size);
    batch(() => {
      listError.value = "";
      if (JSON.stringify(names) === JSON.stringify(runNames.value)) return;
      if (names.length <= MOST_RUNS_BY_DEFAULT) defaultNames.value = names;
      else if (!defaultNames.value.some((name) => names.includes(name))) {
        defaultNames.value = names.slice(-1);
      }
      runNames.value = names;
    });
  } catch (error) {
    listError.value = (error as Error).message;
    return;
  }
  await Promise.all(chosenNames.value.map(refresh));
}

export function startLoading() {
  let before: string[] = [];
  effect(() => {
    const added = chosenNames.value.filter((name) => !before.includes(name));
    before = chosenNames.value;
    untracked(() => added.map(refresh));
  });
  reload();
}

/** One run at a time: TensorBoard decodes on one core, and the first should not wait for the last. */
function refresh(name: string): Promise<void> {
  if (!queued.has(name)) {
    queued.add(name);
    queue = queue.then(() => {
      queued.delete(name);
      return chosenNames.value.includes(name) ? fetchRun(name) : undefined;
    });
  }
  return queue;
}

async function fetchRun(name: string) {
  try {
    const info = await get("run", { run: name });
    const older = loaded.value.get(name);
    if (older?.info.revision !== info.revision || older.failed) {
      const run = new Run(name, info);
      const model = older ?? runs.value[0];
      if (model) await run.catchUpWith(model);
      loaded.value = new Map(loaded.value).set(name, run);
    }
    if (runErrors.value.has(name)) {
      runErrors.value = new Map([...runErrors.value].filter(([other]) => other !== name));
    }
  } catch (error) {
    runErrors.value = new Map(runErrors.value).set(name, (error as Error).message);
  }
}

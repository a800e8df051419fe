/** What the user has chosen. Each setting is a signal that is mirrored in TensorBoard's URL. */

import { batch, effect, type Signal, signal } from "@preact/signals";
import { onUrlChange, readUrl, writeUrl } from "./host";

export type Range = [number, number];
type Check = (value: unknown) => boolean;

const isText: Check = (value) => typeof value === "string";
const isFlag: Check = (value) => typeof value === "boolean";
const isTexts: Check = (value) => Array.isArray(value) && value.every(isText);
const isShare: Check = (value) => typeof value === "number" && value >= 0 && value < 1;
const isRange: Check = (value) =>
  Array.isArray(value) && value.length === 2 && value.every(Number.isFinite) && value[0] < value[1];

interface Setting {
  value: Signal<unknown>;
  load(): void;
  /** Returns whether the URL has changed. */
  save(isNewPage?: boolean): boolean;
}

const settings: Setting[] = [];
let isLinked = false;

/** The runs that are ticked while the user has chosen none. A link must name them all the same. */
export const defaultRuns = signal<string[] | null>(null);

function setting<T>(key: string, fallback: T, check: Check, implied?: Signal<T>): Signal<T> {
  const plain = typeof fallback === "string";
  const encode = (value: T) => (plain ? String(value) : JSON.stringify(value));
  let inUrl = readUrl(key);
  isLinked ||= !!inUrl;
  const read = (): T => {
    try {
      const value = plain ? inUrl : JSON.parse(inUrl);
      return inUrl && check(value) ? value : fallback;
    } catch {
      return fallback;
    }
  };
  const value = signal(read());
  const load = () => {
    if (readUrl(key) === inUrl) return;
    inUrl = readUrl(key);
    value.value = read();
  };
  const save = (isNewPage?: boolean) => {
    const [before, text] = [inUrl, encode(value.value ?? implied?.value ?? fallback)];
    inUrl = text === encode(fallback) ? "" : text;
    writeUrl(key, inUrl, isNewPage);
    return inUrl !== before;
  };
  settings.push({ load, save, value });
  return value;
}

function choice<const T extends string>(key: string, ...options: [T, ...T[]]): Signal<T> {
  return setting(key, options[0], (value) => options.includes(value as T));
}

/** `null` leaves a choice to the dashboard. Times are in the unit of `heldIn`, or else of `axis`. */
export const state = {
  view: choice(
    "view",
    "overview",
    "runs",
    "task",
    "steps",
    "information",
    "snr",
    "curves",
    "layer",
  ),
  runs: setting<string[] | null>("runs", null, isTexts, defaultRuns),
  /** The run in question, where a view shows only one. */
  run: setting<string>("run", "", isText),
  /** The rule whose evidence was asked for in that run, and the marked part of the Task view. */
  rule: setting<string>("rule", "", isText),
  part: setting<string>("part", "", isText),
  compare: choice("compare", "beside", "overlay"),
  baseline: setting<string>("baseline", "", isText),
  values: choice("values", "relative", "absolute"),

  runFilter: setting<string>("runFilter", "", isText),
  runSort: setting<string>("runSort", "", isText),
  runsDescending: setting<boolean>("runsDescending", false, isFlag),
  metrics: choice("metrics", "final", "best"),

  axis: choice("axis", "step", "epoch"),
  heldIn: choice("heldIn", "", "step", "epoch"),
  timeScale: choice("timeScale", "linear", "log"),
  time: setting<number | null>("time", null, Number.isFinite),
  zoom: setting<Range | null>("zoom", null, isRange),

  layers: setting<string[] | null>("layers", null, isTexts),
  filter: setting<string>("filter", "", isText),
  fold: setting<boolean | null>("fold", null, isFlag),
  unfolded: setting<string[]>("unfolded", [], isTexts),
  folded: setting<string[]>("folded", [], isTexts),
  family: setting<string>("family", "", isText),
  tensor: setting<string>("tensor", "", isText),
  layer: setting<string>("layer", "", isText),

  heat: setting<string>("heat", "", isText),
  sort: setting<string>("sort", "", isText),
  descending: setting<boolean>("descending", false, isFlag),

  plane: choice("plane", "paths", "chain"),
  pathColor: choice("pathColor", "time", "layer"),
  planeX: setting<Range | null>("planeX", null, isRange),
  planeY: setting<Range | null>("planeY", null, isRange),

  norms: choice("norms", "relative", "absolute"),
  relative: setting<boolean>("relative", false, isFlag),
  statistics: setting<string[] | null>("statistics", null, isTexts),
  separate: setting<boolean>("separate", false, isFlag),
  smoothing: setting<number>("smoothing", 0, isShare),
  valueScale: choice("valueScale", "auto", "linear", "log"),
  distribution: choice("distribution", "bands", "histogram"),
};

export type View = typeof state.view.value;

const settingOf = (value: Signal<unknown>) =>
  settings.find((each) => each.value === value) as Setting;

/** Starts on this view, unless a link or the user has chosen something. */
export function openOn(view: View) {
  if (isLinked) return;
  isLinked = true;
  state.view.value = view;
  settingOf(state.view).save();
}

export function mirrorInUrl() {
  let timer: ReturnType<typeof setTimeout> | undefined;
  const save = () => {
    // Another view or layer is another page. The first change opens it, and the rest join it.
    [state.view, state.layer].some((value) => settingOf(value).save(true));
    for (const each of settings) each.save();
  };
  const saveSoon = () => {
    // Browsers ration history updates, and a dragged slider would use them up.
    clearTimeout(timer);
    timer = setTimeout(save, 150);
  };
  // What a link got wrong is put right without a new page.
  for (const each of settings) each.save();
  effect(() => {
    for (const { value } of [...settings, { value: defaultRuns }]) value.value;
    saveSoon();
  });
  // Back must work at once, so a new page does not wait.
  effect(() => {
    for (const value of [state.view, state.layer]) value.value;
    queueMicrotask(save);
  });
  onUrlChange(() => {
    batch(() => {
      for (const { load } of settings) load();
    });
    saveSoon();
  });
}

/** A copy of `list` with `items` added or removed. */
export function toggled(list: string[], items: string[], present: boolean): string[] {
  const changed = new Set(items);
  const others = list.filter((item) => !changed.has(item));
  return present ? [...others, ...items] : others;
}

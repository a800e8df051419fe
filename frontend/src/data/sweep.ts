/** A summary of every run, for the table of runs. They are fetched only while it is shown. */

import { computed, signal } from "@preact/signals";
import { group } from "d3-array";
import { matcher } from "../format";
import { get, type Routes, type Summary, serverError } from "./api";
import { ruleOf } from "./catalog";
import { runNames } from "./runs";
import { type Setting, settingFormat, valueMatcher } from "./settings";

const AT_ONCE = 4;
const PUBLISH_MS = 1000;

/** A text says why the run could not be read. */
const summaries = signal(new Map<string, Summary | string>());
const hparams = signal(new Map<string, Routes["hparams"][string]>());

/** Rows arrive in bunches, so that a long table is not drawn again for each. */
export async function loadSummaries(signal?: AbortSignal) {
  const names = runNames.peek() ?? [];
  const found = new Map(summaries.peek());
  const waiting = names.toSorted((a, b) => +found.has(a) - +found.has(b));
  let published = 0;
  const work = async () => {
    for (let run = waiting.shift(); run !== undefined && !signal?.aborted; run = waiting.shift()) {
      const answer = await get("summary", { run }).catch((error: Error) => error.message);
      const isOutage = typeof answer === "string" && serverError.peek();
      if (!(isOutage && found.has(run))) found.set(run, answer);
      if (Date.now() - published < PUBLISH_MS || signal?.aborted) continue;
      published = Date.now();
      summaries.value = new Map(found);
    }
  };
  const logged = await get("hparams").catch(() => undefined);
  if (logged && !serverError.peek()) hparams.value = new Map(Object.entries(logged));
  await Promise.all(Array.from({ length: AT_ONCE }, work));
  if (!signal?.aborted) summaries.value = found;
}

export interface Entry {
  name: string;
  summary?: Summary;
  /** Graver verdicts sort first. One that is still to come has none. */
  verdict?: {
    rank: number;
    icon: "error" | "warning" | "info" | "ok";
    text: string;
    detail: string;
  };
  /** By the heading of their column. */
  settings: Map<string, Setting>;
}

function verdictOf(summary: Summary | string): Entry["verdict"] {
  if (typeof summary === "string")
    return { rank: 2, icon: "info", text: "Not read", detail: summary };
  const { findings, flaw, measurements, notices } = summary;
  const first = findings.find(({ severity }) => severity === "error") ?? findings[0];
  if (first) {
    const more = findings.length > 1 ? `, and ${findings.length - 1} more` : "";
    return {
      rank: first.severity === "error" ? 0 : 1,
      icon: first.severity === "error" ? "error" : "warning",
      text: ruleOf(first).title,
      detail: `${first.layer && `${first.layer}, `}step ${first.step.toLocaleString("en")}${more}${flaw && `. The log ${flaw}`}`,
    };
  }
  const detail = notices.join(" ");
  if (flaw) return { rank: 2, icon: "warning", text: `The log ${flaw}`, detail };
  if (!measurements) return { rank: 2, icon: "info", text: "Not checked", detail };
  if (detail) return { rank: 2, icon: "info", text: "No findings in what was read", detail };
  if (summary.not_checked.length) {
    const detail = `Not checked: ${summary.not_checked.join(" ")}`;
    return { rank: 2, icon: "info", text: "No findings, partly checked", detail };
  }
  return { rank: 3, icon: "ok", text: "No findings", detail };
}

export const entries = computed(() =>
  (runNames.value ?? []).map((name): Entry => {
    const answer = summaries.value.get(name);
    const summary = typeof answer === "object" ? answer : undefined;
    const settings = new Map(summary?.settings.map(({ label, value }) => [label, value]));
    for (const [key, value] of Object.entries(hparams.value.get(name) ?? {}))
      settings.set(key, value);
    return {
      name,
      summary,
      settings,
      verdict: answer === undefined ? undefined : verdictOf(answer),
    };
  }),
);

/** The settings in which the runs differ, and those that they all share. */
export const settings = computed(() => {
  const read = entries.value.filter(({ summary }) => summary?.measurements);
  const names = [...new Set(read.flatMap((entry) => [...entry.settings.keys()]))];
  const varies = (name: string) => new Set(read.map((entry) => entry.settings.get(name))).size > 1;
  return {
    varied: names.filter(varies),
    shared: [...(read[0]?.settings ?? [])].filter(([name]) => !varies(name)),
  };
});

const formats = computed(() => {
  const names = new Set(entries.value.flatMap((entry) => [...entry.settings.keys()]));
  const valuesOf = (name: string) => entries.value.map((entry) => entry.settings.get(name));
  return new Map([...names].map((name) => [name, settingFormat(valuesOf(name))]));
});

export const formatSetting = (name: string, value?: Setting) =>
  formats.value.get(name)?.(value) ?? "";

/** "Optimizer=Adam" asks for that very value. Other filters may match any part of a row's texts. */
export function runMatcher(filter: string): (entry: Entry) => boolean {
  const matches = matcher(filter);
  const [, key, typed = ""] = filter.trim().match(/^(.+?)\s*=\s*(.*)$/s) ?? [];
  const ending = [...formats.value.keys()].filter(
    (name) => key && name.toLowerCase().endsWith(key.toLowerCase()),
  );
  const exact = ending.filter((name) => name.length === key.length);
  const asked = exact.length ? exact : ending;
  const isValue = valueMatcher(typed);
  return ({ name, verdict, summary, settings: own }) => {
    const values = [...own].map(([key, value]) => [key, value, formatSetting(key, value)] as const);
    if (asked.length) {
      return (
        values.some(([key, value, shown]) => asked.includes(key) && isValue(value, shown)) ||
        (!exact.some((key) => own.has(key)) && matches(name))
      );
    }
    return [
      name,
      verdict?.text ?? "",
      summary?.flaw ?? "",
      verdict && verdict.rank < 2 ? verdict.icon : "",
      ...values.flatMap(([key, value, shown]) => [`${key}=${value}`, `${key}=${shown}`]),
    ].some(matches);
  };
}

/** Validation comes first, as it says the most about which run is best. */
export const metrics = computed(() => {
  const all = entries.value.flatMap(({ summary }) => summary?.metrics ?? []);
  const isHeldOut = (name: string) => /^(val|eval|test)/.test(name);
  return [...group(all, ({ name }) => name)]
    .map(([name, own]) => ({ name, goal: own[0].goal, own }))
    .sort((a, b) => +isHeldOut(b.name) - +isHeldOut(a.name));
});

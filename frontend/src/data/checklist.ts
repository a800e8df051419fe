/** All that the rules have found in the chosen runs, with the hints and the explained troubles. */

import { computed } from "@preact/signals";
import { state } from "../state";
import type { Check, Finding } from "./api";
import { type Layer, layerNamed } from "./layers";
import type { Run } from "./run";
import { runs } from "./runs";

export interface Located {
  finding: Finding;
  run: Run;
  layer?: Layer;
  /** Where another trouble explains this one, a sentence that names it. */
  explained?: string;
}

export const checksOf = (run: Run): Check[] => run.checklist().data.value ?? [];

const GRAVITY = ["error", "warning", "hint"];
const rank = ({ finding, explained }: Located) =>
  explained ? GRAVITY.length : GRAVITY.indexOf(finding.severity);

/** Errors first, then warnings and hints, and last what those explain. */
export function troublesOf(run: Run): Located[] {
  return checksOf(run)
    .flatMap(({ findings, reason }) =>
      findings.map((finding) => ({
        finding,
        run,
        layer: layerNamed(run, finding.layer),
        explained: reason,
      })),
    )
    .sort((a, b) => rank(a) - rank(b));
}

/** What the rule has found whose evidence was asked for. */
export const asked = computed<Located[]>(() => {
  const run = state.rule.value && runs.value.find(({ name }) => name === state.run.value);
  return run ? troublesOf(run).filter(({ finding }) => finding.rule === state.rule.value) : [];
});

/** Those of `wanted` come first, and none comes twice. */
export function leadingWith(wanted: Located[], others: Located[]): Located[] {
  const isWanted = ({ run, finding }: Located) =>
    wanted.some(
      (each) =>
        each.run === run &&
        each.finding.rule === finding.rule &&
        each.finding.layer === finding.layer,
    );
  return [...wanted, ...others.filter((item) => !isWanted(item))];
}

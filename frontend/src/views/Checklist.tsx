/** Every rule and hint of one run: found, explained by another, not checked, or clear. */

import { group } from "d3-array";
import { placeholder } from "../chart/Card";
import { Swatch } from "../chart/Legend";
import type { Check } from "../data/api";
import { ruleOf } from "../data/catalog";
import { checksOf, troublesOf } from "../data/checklist";
import type { Run } from "../data/run";
import { runColor, runs } from "../data/runs";
import { Icon } from "../shell/Icon";
import { RunName } from "../shell/Name";
import { FindingText } from "./Findings";

const STATES = ["found", "explained", "not checked", "clear"] as const;

function Titles({ checks, icon }: { checks: Check[]; icon: "ok" | "unknown" }) {
  return (
    <ul>
      {checks.map((check) => (
        <li key={check.rule} title={check.rule}>
          <Icon name={icon} size={16} />
          {ruleOf(check).title}
          {check.is_hint && <small>hint</small>}
        </li>
      ))}
    </ul>
  );
}

export function Checklist({ run }: { run: Run }) {
  const isNamed = runs.value.length > 1;
  const by = group(checksOf(run), ({ state }) => state);
  const counts = STATES.flatMap((each) => (by.has(each) ? `${by.get(each)?.length} ${each}` : []));
  const [unchecked, clear] = [by.get("not checked"), by.get("clear")];
  return (
    <section
      class="card findings checklist"
      aria-label={isNamed ? `Checklist of ${run.name}` : "Checklist"}
    >
      <header>
        {isNamed && <Swatch color={runColor(run.name)} />}
        {isNamed && <RunName name={run.name} />}
        <span>{counts.join(", ")}</span>
      </header>
      {placeholder([run.checklist()])}
      {troublesOf(run).map((item, i) => (
        <FindingText key={i} item={item} linked />
      ))}
      {unchecked && (
        <section aria-label="Not checked">
          <h3>Not checked</h3>
          {[...group(unchecked, ({ reason }) => reason)].map(([reason, checks]) => (
            <div key={reason}>
              <Titles checks={checks} icon="unknown" />
              <p class="note">{reason}</p>
            </div>
          ))}
        </section>
      )}
      {clear && (
        <section aria-label="Clear">
          <h3>Clear: these were looked for and not found</h3>
          <Titles checks={clear} icon="ok" />
        </section>
      )}
    </section>
  );
}

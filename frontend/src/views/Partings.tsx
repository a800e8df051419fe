/** Where each ticked run first parts from the baseline, as `tb-layerstats compare` says it. */

import { batch } from "@preact/signals";
import { placeholder } from "../chart/Card";
import { Swatch } from "../chart/Legend";
import type { Difference } from "../data/api";
import { baseline } from "../data/baseline";
import { layerStatistics, statistics } from "../data/catalog";
import { layerNamed } from "../data/layers";
import type { Run } from "../data/run";
import { runColor, runs } from "../data/runs";
import { openLayer } from "../data/selection";
import { moveCursorToStep } from "../data/time";
import { openMark } from "../data/trace";
import { formatCount, labelled, plural } from "../format";
import { Icon } from "../shell/Icon";
import { resetTicks, showWholeRun, state } from "../state";

const AROUND = 32;

export function Partings() {
  const base = baseline.value;
  if (!base) return null;
  return (
    <section class="card findings" aria-label="Against the baseline">
      {runs.value
        .filter((run) => run !== base)
        .map((run) => (
          <Parting key={run.name} run={run} base={base} />
        ))}
    </section>
  );
}

/** What leads to a difference's curves, if it has any. */
function opener(run: Run, { layer: name, statistic, step }: Difference) {
  const layer = layerNamed(run, name);
  if (!name && run.info.traced && step > 1 && ["loss", "learning_rate"].includes(statistic)) {
    return () => openMark(run, { step, first: Math.max(0, step - AROUND), last: step + AROUND });
  }
  const curve = statistic === "loss" ? "logs/loss" : statistic;
  if (!layer && !statistics.value.includes(curve)) return undefined;
  return () =>
    batch(() => {
      showWholeRun();
      state.run.value = run.name;
      state.filter.value = "";
      moveCursorToStep(run, step);
      if (layer && !layerStatistics.value.includes(curve)) return openLayer(layer);
      if (layer) resetTicks([layer.key]);
      state.statistics.value = [curve];
      state.view.value = "curves";
    });
}

function Sentence({ difference: { layer, kind, tensor, words } }: { difference: Difference }) {
  const [what, before, after] = words;
  const place = [layer, tensor !== "output" && tensor].filter(Boolean).join("/");
  return (
    <>
      {what}
      {place && ` in ${labelled(place, kind)}`}: <b>{after}</b>, against {before} in the baseline.
    </>
  );
}

function Parting({ run, base }: { run: Run; base: Run }) {
  const resource = run.differences(base);
  const answer = resource.data.value;
  if (!answer) return placeholder([resource]);
  const [first, ...rest] = answer.differences;
  const [from, to] = answer.steps?.map(formatCount) ?? [];
  const open = first && opener(run, first);
  return (
    <div class="finding parting">
      <Swatch color={runColor(run.name)} />
      <div>
        <h3>
          {run.name}{" "}
          {first
            ? "parts from"
            : answer.obstacle
              ? "cannot be compared with"
              : "does not part from"}{" "}
          {base.name}
          {first && ` at step ${formatCount(first.step)}`}
        </h3>
        <p>
          {first ? (
            <Sentence difference={first} />
          ) : (
            answer.obstacle || `From step ${from} to ${to}, they differ no more than two seeds do.`
          )}
          {[base, run]
            .filter(({ info }) => info.flaw)
            .map(({ name, info }) => ` The log of ${name} ${info.flaw}, so not all was compared.`)}
        </p>
        {rest.length > 0 && (
          <details class="advice">
            <summary>{plural(rest.length, "further difference")}</summary>
            {rest.map((difference, i) => (
              <p key={i}>
                Step {formatCount(difference.step)}. <Sentence difference={difference} />
              </p>
            ))}
          </details>
        )}
      </div>
      {open && (
        <button type="button" class="text-button accent" onClick={open}>
          Show difference
          <Icon name="right" size={14} />
        </button>
      )}
    </div>
  );
}

import { computed, useSignal } from "@preact/signals";
import { useLayoutEffect, useRef } from "preact/hooks";
import { baseline } from "../data/baseline";
import { tensorRoles } from "../data/layers";
import {
  chosenNames,
  pendingNames,
  runColor,
  runNames,
  runs,
  setBaseline,
  tickRuns,
} from "../data/runs";
import { byEpoch, byEveryStep, hasEpochs, setAxis } from "../data/time";
import { matcher } from "../format";
import { state, type View } from "../state";
import { bound, Choice, Filter, Select, TextButton } from "./controls";
import { LayerPicker } from "./LayerPicker";
import { RunName, RunOptions } from "./Name";

const FILTER_RUNS_ABOVE = 5;

/** The other views have no use for the time cursor, or for a choice of layers. */
export const hasLayerCharts = computed(
  () => runs.value.length > 0 && !["runs", "task"].includes(state.view.value),
);

export function Sidebar() {
  const hasCharts = hasLayerCharts.value;
  return (
    <aside aria-label="Settings">
      <RunPicker isShort={hasCharts} />
      {hasCharts && <Settings />}
      {hasCharts && <LayerPicker />}
    </aside>
  );
}

function RunPicker({ isShort }: { isShort: boolean }) {
  const filter = useSignal("");
  const list = useRef<HTMLUListElement>(null);
  useLayoutEffect(() => {
    list.current?.querySelector(":checked")?.closest("li")?.scrollIntoView({ block: "nearest" });
  }, [isShort]);
  const all = runNames.value ?? [];
  const shown = all.filter(matcher(filter.value));
  return (
    <section class="runs" aria-label="Runs">
      <header>
        <h2>
          Runs{" "}
          <small>
            {chosenNames.value.length === all.length
              ? all.length
              : `${chosenNames.value.length} of ${all.length}`}
          </small>
        </h2>
        {all.length > 1 && (
          <>
            <TextButton label="Select all runs" onClick={() => tickRuns(shown, true)}>
              All
            </TextButton>
            <TextButton label="Select no run" onClick={() => tickRuns(shown, false)}>
              None
            </TextButton>
          </>
        )}
      </header>
      {all.length > FILTER_RUNS_ABOVE && <Filter label="Filter runs" {...bound(filter)} />}
      <ul ref={list} class="list">
        {shown.map((name) => (
          <li key={name} class="entry">
            <label title={name}>
              <input
                type="checkbox"
                aria-label={name}
                style={{ "--tick": runColor(name) }}
                checked={chosenNames.value.includes(name)}
                onChange={(event) => tickRuns([name], event.currentTarget.checked)}
              />
              <RunName name={name} among={all} />
              {name === state.baseline.value && <span class="detail">baseline</span>}
              {pendingNames.value.includes(name) && (
                <span class="spinner" role="status" aria-label={`Reading ${name}`} />
              )}
            </label>
          </li>
        ))}
        {!shown.length && <li class="nothing">No run matches the filter.</li>}
      </ul>
    </section>
  );
}

/** The views that each of these settings acts on. */
const ACTS_ON = {
  baseline: ["overview", "curves"],
  compare: ["information", "snr", "curves"],
  tensor: ["overview", "information", "snr", "curves"],
} satisfies Record<string, View[]>;

const unless = (views: View[], reason: string) =>
  views.includes(state.view.value) ? undefined : reason;

/** A setting that a view has no use for is disabled, not removed, so that nothing jumps. */
function Settings() {
  const tensors = [...tensorRoles.value.keys()];
  const noRatios = unless(ACTS_ON.baseline, "Only Overview and Curves compare with a baseline.");
  const noLayout = unless(ACTS_ON.compare, "This view has only one way to show several runs.");
  const noTensor = unless(ACTS_ON.tensor, "This view does not show a layer by one of its tensors.");
  const noEpochs = byEveryStep.value
    ? "This view counts steps."
    : hasEpochs.value
      ? undefined
      : "A ticked run has no epochs.";
  return (
    <section class="settings" aria-label="Display">
      {(runNames.value?.length ?? 0) > 1 && (
        <div class="field" title={noRatios}>
          <span>Baseline</span>
          <Select
            label="Baseline"
            disabled={!!noRatios}
            value={state.baseline.value}
            onChange={setBaseline}
          >
            <option value="">None</option>
            <RunOptions names={runNames.value ?? []} chosen={state.baseline.value} width={108} />
          </Select>
        </div>
      )}
      {baseline.value && (
        <Choice
          label="Values"
          options={[
            ["relative", "Ratio"],
            ["absolute", "Absolute"],
          ]}
          {...bound(state.values)}
          value={noRatios ? "absolute" : state.values.value}
          idle={noRatios}
        />
      )}
      {runs.value.length > 1 && (
        <Choice
          label="Compare"
          options={[
            ["beside", "Side by side"],
            ["overlay", "Overlaid"],
          ]}
          {...bound(state.compare)}
          value={noLayout ? undefined : state.compare.value}
          idle={noLayout}
        />
      )}
      <Choice
        label="Time"
        value={byEpoch.value ? "epoch" : "step"}
        options={[
          ["step", "Step"],
          ["epoch", "Epoch"],
        ]}
        onChange={setAxis}
        idle={noEpochs}
      />
      <Choice
        label="Time scale"
        options={[
          ["linear", "Linear"],
          ["log", "Log"],
        ]}
        {...bound(state.timeScale)}
      />
      <div
        class="field"
        title={noTensor ?? "Which of a layer’s variables or outputs stands for it"}
      >
        <span>Tensor</span>
        <Select
          label="Tensor"
          disabled={!!noTensor}
          {...bound(state.tensor)}
          value={tensors.includes(state.tensor.value) ? state.tensor.value : ""}
        >
          <option value="">Largest in each layer</option>
          {tensors.map((name) => (
            <option key={name} value={name}>
              {name}
            </option>
          ))}
        </Select>
      </div>
    </section>
  );
}

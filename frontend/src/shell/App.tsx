import { useEffect, useErrorBoundary, useLayoutEffect, useRef, useState } from "preact/hooks";
import { Tooltip } from "../chart/Tooltip";
import { serverError } from "../data/api";
import { chosenNames, pendingNames, runNames, runs } from "../data/runs";
import { restores, state, type View } from "../state";
import { Curves } from "../views/Curves";
import { Information } from "../views/Information";
import { LayerView } from "../views/LayerView";
import { Overview } from "../views/Overview";
import { Runs } from "../views/Runs";
import { Snr } from "../views/Snr";
import { Steps } from "../views/Steps";
import { Task } from "../views/Task";
import { Failed, Loading, NoData, Notices, Page } from "./messages";
import { hasLayerCharts, Sidebar } from "./Sidebar";
import { TimeBar } from "./TimeBar";

const PATIENCE_MS = 400;

const VIEWS = {
  runs: { title: "Runs", Content: Runs },
  overview: { title: "Overview", Content: Overview },
  task: { title: "Task", Content: Task },
  steps: { title: "Steps", Content: Steps },
  information: { title: "Information plane", Content: Information },
  snr: { title: "Gradient SNR", Content: Snr },
  curves: { title: "Curves", Content: Curves },
  layer: { title: "Layer", Content: LayerView },
};

const focusTab = () => document.getElementById(`tab-${state.view.value}`)?.focus();

export function App() {
  if (!runNames.value?.length) {
    if (serverError.value) {
      return (
        <Page title="Layer Stats could not load.">
          <Failed reason={serverError.value} />
        </Page>
      );
    }
    return runNames.value ? <NoData /> : <Loading what="Looking for runs…" />;
  }
  return (
    <div class="app">
      <button type="button" class="skip" onClick={() => focusTab()}>
        Skip to the views
      </button>
      <Sidebar />
      <main>
        <Tabs />
        {hasLayerCharts.value && <TimeBar />}
        <Content />
      </main>
      <Tooltip />
    </div>
  );
}

function Tabs() {
  const views = Object.keys(VIEWS) as View[];
  const onKeyDown = (event: KeyboardEvent) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    event.preventDefault();
    state.view.value =
      views[(views.indexOf(state.view.value) + move + views.length) % views.length];
    focusTab();
  };
  return (
    <div class="tabs" role="tablist" aria-label="Views" onKeyDown={onKeyDown}>
      {views.map((view) => (
        <button
          key={view}
          id={`tab-${view}`}
          type="button"
          role="tab"
          aria-selected={view === state.view.value}
          tabIndex={view === state.view.value ? 0 : -1}
          onClick={() => {
            state.view.value = view;
          }}
        >
          {VIEWS[view].title}
        </button>
      ))}
    </div>
  );
}

function Content() {
  const view = state.view.value;
  const ref = useRef<HTMLDivElement>(null);
  // Back returns to the place that was left. A view that is opened anew starts at its top.
  const places = useRef(new Map<View, number>());
  const shown = useRef(view);
  const restored = useRef(restores.value);
  const isRestored = restores.value !== restored.current;
  useLayoutEffect(() => {
    restored.current = restores.value;
  });
  if (ref.current && shown.current !== view)
    places.current.set(shown.current, ref.current.scrollTop);
  shown.current = view;
  useLayoutEffect(() => {
    ref.current?.scrollTo(0, isRestored ? (places.current.get(view) ?? 0) : 0);
    // The button that led here is gone, and the keyboard would have to start over.
    if (document.hasFocus() && document.activeElement === document.body) ref.current?.focus();
  }, [view]);
  // A short wait for all runs keeps the charts from rearranging as each one arrives.
  const [patient, setPatient] = useState(true);
  useEffect(() => void setTimeout(() => setPatient(false), PATIENCE_MS), []);
  return (
    <div ref={ref} class="content" tabIndex={-1} role="tabpanel" aria-labelledby={`tab-${view}`}>
      <Notices />
      <Body key={view} view={view} patient={patient} />
    </div>
  );
}

function Body({ view, patient }: { view: View; patient: boolean }) {
  const [error] = useErrorBoundary((caught) => console.error(caught));
  if (error) {
    return (
      <Page title="This view could not be drawn.">
        <p>That is a fault in tb-layerstats ({String(error)}). The other views may still work.</p>
      </Page>
    );
  }
  if (view === "runs") return <Runs />;
  if (pendingNames.value.length && (patient || !runs.value.length))
    return <Loading what="Reading measurements…" />;
  if (!chosenNames.value.length) {
    return (
      <Page title="No run is selected.">
        <p>Tick one or more runs in the sidebar.</p>
      </Page>
    );
  }
  if (!runs.value.length) {
    return (
      <Page title="The selected runs have no readable measurement.">
        <p>The message above gives the reason. Tick another run in the sidebar.</p>
      </Page>
    );
  }
  const { Content } = VIEWS[view];
  return <Content />;
}

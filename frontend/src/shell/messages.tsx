/** Loading, empty and failed states. Each says what is happening, and what to do. */

import type { ComponentChildren } from "preact";
import { serverError } from "../data/api";
import {
  chosenNames,
  chosenRuns,
  emptyReason,
  missingNames,
  reload,
  runErrors,
} from "../data/runs";
import { listed } from "../format";
import { Icon } from "./Icon";

export function Loading({ what = "Loading…" }: { what?: string }) {
  return (
    <p class="loading" role="status">
      <span class="spinner" />
      {what}
    </p>
  );
}

function Retry() {
  return (
    <button type="button" class="text-button accent" onClick={reload}>
      Try again
    </button>
  );
}

export function Failed({ reason }: { reason: string }) {
  return (
    <p class="failed" role="alert">
      <Icon name="error" />
      <span>{reason}</span>
      <Retry />
    </p>
  );
}

export function Page({ title, children }: { title: string; children: ComponentChildren }) {
  return (
    <div class="page">
      <h1>{title}</h1>
      {children}
    </div>
  );
}

export function NoData() {
  return (
    <Page title="No layer statistics were found.">
      <p>{emptyReason.value}</p>
      <p>To record layer statistics, change one line where you train:</p>
      <pre>
        {"import tb_layerstats\n\n"}
        <del>{'callback = keras.callbacks.TensorBoard("runs/a")'}</del>
        <ins>{'callback = tb_layerstats.LayerStats("runs/a")'}</ins>
        {"model.fit(x, y, callbacks=[callback])"}
      </pre>
      <p>
        In PyTorch, call <code>{'tb_layerstats.watch(model, "runs/a")'}</code> before the loop.
      </p>
      <p>If you have done that:</p>
      <ul>
        <li>
          Check that TensorBoard’s <code>--logdir</code> is that directory, or one above it.
        </li>
        <li>Give it a moment if training has only just begun, or the directory is large.</li>
      </ul>
      <Retry />
    </Page>
  );
}

/** What could not be fetched or read. Whatever could be stays on the screen below. */
export function Notices() {
  const errors = [...runErrors.value].filter(([name]) => chosenNames.value.includes(name));
  return (
    <>
      {serverError.value && (
        <Failed reason={`${serverError.value} These are the last numbers it sent.`} />
      )}
      {missingNames.value.length > 0 && (
        <p class="notice" role="status">
          <Icon name="warning" />
          <span>
            This link names {listed(missingNames.value, 5)}, which TensorBoard does not have or has
            not read yet.
          </span>
        </p>
      )}
      {errors.map(([name, reason]) => (
        <Failed key={name} reason={`Could not load ${name}. ${reason}`} />
      ))}
      {chosenRuns.value.flatMap(({ name, info }) =>
        info.notices.map((notice) => (
          <p key={name + notice} class="notice" role="status">
            <Icon name="warning" />
            <span>
              <b>{name}</b> {notice}
            </span>
          </p>
        )),
      )}
    </>
  );
}

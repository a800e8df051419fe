/** TensorBoard imports this module into the tab's frame and calls `render`. */

import { render as mount } from "preact";
import { reload, startLoading } from "./data/runs";
import { highlightThrough } from "./data/selection";
import { fontFaces, onReload, watchDarkMode } from "./host";
import { App } from "./shell/App";
import { mirrorInUrl } from "./state";
import base from "./styles/base.css";
import charts from "./styles/charts.css";
import controls from "./styles/controls.css";
import messages from "./styles/messages.css";
import shell from "./styles/shell.css";
import task from "./styles/task.css";
import timeBar from "./styles/time-bar.css";
import views from "./styles/views.css";
import { dark } from "./theme";

function addStyle(text = "") {
  return document.head.appendChild(
    Object.assign(document.createElement("style"), { textContent: text }),
  );
}

export function render() {
  document.documentElement.lang = "en";
  addStyle([fontFaces(), base, controls, shell, timeBar, messages, charts, views, task].join("\n"));
  highlightThrough(addStyle());
  watchDarkMode((isDark) => {
    dark.value = isDark;
    document.documentElement.classList.toggle("dark", isDark);
  });
  mirrorInUrl();
  onReload(reload);
  startLoading();
  mount(<App />, document.body.appendChild(document.createElement("div")));
}

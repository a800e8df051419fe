/** Everything that reaches out of our frame into TensorBoard's page. */

interface HashStorage {
  getString(key: string): string | undefined;
  setString(key: string, value: string, options: object): void;
}

const PREFIX = "p.layerstats.";
const storage = (parent as { tensorboard?: { tf_storage?: HashStorage } }).tensorboard?.tf_storage;

export function readUrl(key: string): string {
  return storage?.getString(PREFIX + key) ?? "";
}

/** An empty value removes the key. With `isNewPage`, the browser's Back button undoes it. */
export function writeUrl(key: string, value: string, isNewPage = false) {
  if (value === readUrl(key)) return;
  storage?.setString(PREFIX + key, value, { defaultValue: "", useLocationReplace: !isNewPage });
}

export function onUrlChange(listener: () => void) {
  parent.addEventListener("hashchange", listener);
}

/**
 * TensorBoard calls this for its reload button and its timer. If its server has stopped, it covers
 * the tab with a warning instead. The tab then stays on top, and finds that out by reloading.
 */
export function onReload(reload: () => void) {
  const frame = frameElement as HTMLElement | null;
  if (frame) Object.assign(frame, { reload });
  const holder = frame?.closest("plugins-component");
  if (!frame || !holder) return;
  new MutationObserver(() => {
    const isCovered = !!holder.querySelector(":scope > .warning");
    frame.style.zIndex = isCovered ? "1" : "";
    if (!isCovered) return;
    frame.style.position ||= "relative";
    reload();
  }).observe(holder, { childList: true });
}

/** Calls back at once, and on every change. Nothing but a class announces the theme. */
export function watchDarkMode(listener: (dark: boolean) => void) {
  const { body } = parent.document;
  const report = () => listener(body.classList.contains("dark-mode"));
  new MutationObserver(report).observe(body, { attributeFilter: ["class"] });
  report();
}

/** TensorBoard's own font rules, with addresses that also hold under a path prefix. */
export function fontFaces(): string {
  return [...parent.document.querySelectorAll("style")]
    .flatMap((style) => style.textContent?.match(/@font-face\s*{[^}]*font-roboto[^}]*}/g) ?? [])
    .join("\n")
    .replaceAll("/font-roboto/", "../../../font-roboto/");
}

/** Firefox takes a download from inside our frame for a navigation, which TensorBoard forbids. */
export function download(name: string, content: Blob) {
  const link = parent.document.createElement("a");
  link.href = URL.createObjectURL(content);
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

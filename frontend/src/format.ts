import { format } from "d3-format";

export const ABSENT = "–";

export const formatCount = format(",");
export const formatCompact = format(".3~s");

/** With an exponent where the plain form would be long. */
export function formatNumber(value: number, digits = 3): string {
  if (!Number.isFinite(value)) return ABSENT;
  const size = Math.abs(value);
  const plain = size === 0 || (size >= 1e-3 && size < 1e5);
  const whole = size >= 10 ** digits && plain;
  return format(whole ? ",.0f" : plain ? `,.${digits}~r` : `.${digits - 1}~e`)(value).replace(
    "+",
    "",
  );
}

export function plural(count: number, noun: string): string {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function capitalized(text: string): string {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/** "a, b and 3 more" */
export function listed(names: string[], most = 3): string {
  const shown =
    names.length > most ? [...names.slice(0, most - 1), `${names.length - most + 1} more`] : names;
  return shown.length > 1 ? `${shown.slice(0, -1).join(", ")} and ${shown.at(-1)}` : shown.join("");
}

let ruler: CanvasRenderingContext2D | undefined;

/** Measures a text in pixels, in the font of the charts. */
export function textWidth(text: string): number {
  ruler ??= document.createElement("canvas").getContext("2d") as CanvasRenderingContext2D;
  ruler.font = "11px Roboto, sans-serif";
  return ruler.measureText(text).width;
}

/** Keeps the end of a name, which is the part that tells layers apart. */
export function shortened(name: string, width: number): string {
  if (textWidth(name) <= width) return name;
  const letters = [...name].slice(-100);
  while (letters.length > 1 && textWidth(`…${letters.join("")}`) > width) letters.shift();
  return `…${letters.join("")}`;
}

/** A filter is a regular expression, as elsewhere in TensorBoard, or else plain text. */
export function matcher(filter: string): (name: string) => boolean {
  const contains = (name: string) => name.toLowerCase().includes(filter.toLowerCase());
  try {
    const pattern = new RegExp(filter, "i");
    return (name) => pattern.test(name) || contains(name);
  } catch {
    return contains;
  }
}

/** A layer as messages call it: "7 (Softmax)". */
export const labelled = (name: string, kind: string) =>
  name && kind && kind !== name.split("/").at(-1) ? `${name} (${kind})` : name;

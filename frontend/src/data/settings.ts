/** How the table of runs writes a setting, and finds the runs that have one. */

import { formatCount, formatNumber, matcher } from "../format";

export type Setting = number | string;

const LEAST_DIGITS = 4;
const MOST_DIGITS = 17;

/** Writes one setting's values with as many digits as it takes to tell them apart. */
export function settingFormat(values: (Setting | undefined)[]): (value?: Setting) => string {
  let digits = LEAST_DIGITS;
  const text = (value: Setting = "") => {
    if (typeof value === "string") return value;
    return Number.isInteger(value) ? formatCount(value) : formatNumber(value, digits);
  };
  const numbers = [...new Set(values.filter((value) => typeof value === "number"))];
  while (digits < MOST_DIGITS && new Set(numbers.map(text)).size < numbers.length) digits++;
  return text;
}

/** Reads a number as the table writes it, too. Other text is NaN. */
const numberIn = (text: string) => Number(text.replaceAll(",", "").replace("−", "-") || NaN);

/** Whether what was typed after "=" is the whole value: as a number, as text or as a pattern. */
export function valueMatcher(typed: string): (value: Setting, shown: string) => boolean {
  const number = numberIn(typed);
  const matches = matcher(`^(?:${typed})$`);
  return (value, shown) =>
    Number.isNaN(number)
      ? !typed || shown.toLowerCase() === typed.toLowerCase() || matches(shown)
      : value === number || numberIn(shown) === number;
}

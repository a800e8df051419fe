/** A decimal such as 0.01 or 3e-4, or else a whole number, as in "run10" and "v1.2.10". */
const NUMBER = /((?:(?<==)-)?(?:(?<!\d\.?)\d+\.\d+(?!\.?\d)|\d+)(?:e[-+]?\d+)?)/i;

const alphabetically = new Intl.Collator("en", { numeric: true }).compare;
const bySize = (a: number, b: number) => +(a > b) - +(a < b);

/** Texts and numbers in turn. The separator before a number does not count. */
const piecesOf = (name: string) => name.split(NUMBER).map((text) => text.replace(/[=_ -]$/, ""));

/** Orders the numbers inside names by their size. */
export function byName(a: string, b: string): number {
  const [first, second] = [a, b].map(piecesOf);
  for (let i = 0; i < Math.min(first.length, second.length); i++) {
    const order = i % 2 ? bySize(+first[i], +second[i]) : alphabetically(first[i], second[i]);
    if (order) return order;
  }
  return first.length - second.length || alphabetically(a, b);
}

/** What is absent goes last, in either direction. */
export function sortedBy<T>(items: T[], key: (item: T) => unknown, isDescending: boolean): T[] {
  const keyed = items.map((item) => ({ item, key: key(item) ?? NaN }));
  const isAbsent = (value: unknown) => Number.isNaN(value);
  const order = (a: unknown, b: unknown) =>
    typeof a === "number" && typeof b === "number" ? bySize(a, b) : byName(String(a), String(b));
  return keyed
    .sort(
      (a, b) =>
        +isAbsent(a.key) - +isAbsent(b.key) || (isDescending ? -1 : 1) * order(a.key, b.key),
    )
    .map(({ item }) => item);
}

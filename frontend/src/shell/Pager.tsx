import type { Signal } from "@preact/signals";
import { formatCount } from "../format";
import { IconButton } from "./controls";

/** The `wanted` page of `items`, and the buttons that turn it. */
export function paged<T>(items: T[], size: number, of: string, wanted: Signal<number>) {
  const pages = Math.ceil(items.length / size);
  const page = Math.max(0, Math.min(wanted.value, pages - 1));
  const shown = items.slice(page * size, (page + 1) * size);
  const pager = pages > 1 && (
    <nav class="pager" aria-label={`Pages of ${of}`}>
      {page * size + 1}–{page * size + shown.length} of {formatCount(items.length)}
      <IconButton
        label="Previous page"
        icon="left"
        disabled={page === 0}
        onClick={() => (wanted.value = page - 1)}
      />
      <IconButton
        label="Next page"
        icon="right"
        disabled={page === pages - 1}
        onClick={() => (wanted.value = page + 1)}
      />
    </nav>
  );
  return [shown, pager] as const;
}

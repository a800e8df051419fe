const STROKES = {
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  left: "M14.5 6l-6 6 6 6",
  right: "M9.5 6l6 6-6 6",
  down: "M6 9.5l6 6 6-6",
  ascending: "M12 19V5M6 11l6-6 6 6",
  descending: "M12 5v14M6 13l6 6 6-6",
  close: "M6 6l12 12M18 6L6 18",
  flag: "M6 21V4h12l-2.5 4.5L18 13H6",
  search: "M4 10a6 6 0 1 0 12 0a6 6 0 1 0-12 0M14.5 14.5L20 20",
  ok: "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0M8 12.5l2.8 2.8L16.2 9",
  info: "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0M12 11.5v5M12 7.8v.1",
  error: "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0M12 7.5v5.5M12 16.4v.1",
  hint: "M9.5 17v-1.8a6.2 6.2 0 1 1 5 0V17ZM10 20.8h4",
  unknown:
    "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0M9.5 9.8a2.5 2.5 0 1 1 3.6 2.2c-.8.4-1.1.8-1.1 1.5M12 16.6v.1",
  warning: "M12 3.5L21.5 20h-19ZM12 10v4M12 17v.1",
};
const FILLS = { play: "M8.5 6v12l9.5-6Z", pause: "M7.5 6h2v12h-2ZM14.5 6h2v12h-2Z" };
const PATHS = { ...STROKES, ...FILLS };

/** Decoration: whatever holds it carries the label. */
export function Icon({ name, size = 18 }: { name: keyof typeof PATHS; size?: number }) {
  return (
    <svg
      class={`icon icon-${name}`}
      width={size}
      height={size}
      viewBox="0 0 24 24"
      aria-hidden="true"
    >
      <path
        d={PATHS[name]}
        stroke="currentColor"
        stroke-width="2"
        stroke-linecap="round"
        stroke-linejoin="round"
        fill={name in FILLS ? "currentColor" : "none"}
      />
    </svg>
  );
}

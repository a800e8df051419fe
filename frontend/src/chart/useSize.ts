import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Size } from "./axes";

/** Follows an element's size. It keeps the last one while TensorBoard hides the tab. */
export function useSize() {
  const ref = useRef<HTMLDivElement>(null);
  const [size, setSize] = useState<Size>({ width: 0, height: 0 });
  useLayoutEffect(() => {
    const element = ref.current as HTMLDivElement;
    const observer = new ResizeObserver(() => {
      const { clientWidth: width, clientHeight: height } = element;
      setSize((old) =>
        !width || (old.width === width && old.height === height) ? old : { width, height },
      );
    });
    observer.observe(element);
    return () => observer.disconnect();
  }, []);
  return [ref, size] as const;
}

/** Labelled form controls. All are native elements, so they work by keyboard. */

import type { Signal } from "@preact/signals";
import type { ComponentChildren } from "preact";
import { useId } from "preact/hooks";
import { describe } from "../data/catalog";
import { Icon } from "./Icon";

interface ChoiceProps<T> {
  label: string;
  /** None where no option describes what is shown. */
  value?: T;
  options: [value: T, text: string, disabled?: boolean][];
  onChange(value: T): void;
  /** The options speak for themselves: only a screen reader gets the label. */
  bare?: boolean;
  /** Why it has no effect at present. It is then disabled. */
  idle?: string;
}

/** The props that tie a control to a setting. */
export function bound<T>(setting: Signal<T>) {
  return {
    value: setting.value,
    onChange: (value: T) => {
      setting.value = value;
    },
  };
}

export function Choice<T extends string>({
  label,
  value,
  options,
  onChange,
  bare,
  idle,
}: ChoiceProps<T>) {
  const name = useId();
  return (
    <div class="field" role="radiogroup" aria-label={label} title={idle}>
      {!bare && <span>{label}</span>}
      <div class="segments">
        {options.map(([option, text, disabled]) => (
          <label key={option}>
            <input
              type="radio"
              name={name}
              checked={option === value}
              disabled={disabled || !!idle}
              onChange={() => onChange(option)}
            />
            {text}
          </label>
        ))}
      </div>
    </div>
  );
}

export function Check({
  label,
  value,
  onChange,
}: {
  label: string;
  value: boolean;
  onChange(value: boolean): void;
}) {
  return (
    <label class="check">
      <input type="checkbox" checked={value} onChange={() => onChange(!value)} />
      {label}
    </label>
  );
}

export function Filter({
  label,
  syntax = "regex",
  value,
  onChange,
}: {
  label: string;
  syntax?: string;
  value: string;
  onChange(value: string): void;
}) {
  return (
    <label class="filter">
      <Icon name="search" size={16} />
      <input
        type="search"
        aria-label={label}
        placeholder={`${label} (${syntax})`}
        spellcheck={false}
        value={value}
        onInput={(event) => onChange(event.currentTarget.value)}
      />
    </label>
  );
}

interface SelectProps {
  label: string;
  value: string;
  onChange(value: string): void;
  disabled?: boolean;
  children?: ComponentChildren;
}

export function Select({ label, onChange, children, ...rest }: SelectProps) {
  return (
    <select aria-label={label} {...rest} onChange={(event) => onChange(event.currentTarget.value)}>
      {children}
    </select>
  );
}

export function StatisticOptions({ names }: { names: string[] }) {
  const groups = [...new Set(names.map((name) => describe(name).group))];
  return (
    <>
      {groups.map((group) => (
        <optgroup key={group} label={group}>
          {names
            .filter((name) => describe(name).group === group)
            .map((name) => (
              <option key={name} value={name}>
                {describe(name).label}
              </option>
            ))}
        </optgroup>
      ))}
    </>
  );
}

interface TextButtonProps {
  label: string;
  onClick(): void;
  /** Shorter than `label`, which a screen reader gets. */
  children: ComponentChildren;
}

export function TextButton({ label, ...rest }: TextButtonProps) {
  return <button type="button" class="text-button" aria-label={label} {...rest} />;
}

interface IconButtonProps {
  label: string;
  icon: Parameters<typeof Icon>[0]["name"];
  onClick(): void;
  disabled?: boolean;
}

export function IconButton({ label, icon, ...rest }: IconButtonProps) {
  return (
    <button type="button" class="icon-button" aria-label={label} title={label} {...rest}>
      <Icon name={icon} />
    </button>
  );
}

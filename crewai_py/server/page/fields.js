// Form controls for a JSON Schema. A field is `{element, read}`, and `read` gives undefined for a
// field that is left out, so that the server applies its default or says that it is required.

import { parse } from "./api.js";
import { make, pretty } from "./dom.js";

const MAX_DEPTH = 3; // A type may hold itself. Deeper objects are typed as JSON.
const KINDS = { Text: "string", Number: "number", "Yes or no": "boolean", JSON: "json" };

const control = (tag, properties) => Object.assign(make(tag, ""), properties);
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

export function field(name, given = {}, { root = given, required = true, depth = 0 } = {}) {
  const schema = resolved(given, root);
  const items = resolved(schema.items ?? {}, root);
  const caption = (hint) => captionOf(name, schema, required || schema.type === "boolean", hint);
  if (schema.enum) return choice(caption(), schema);
  if (items.enum) return choices(caption(), items.enum, schema.default ?? [], required);
  if (schema.properties && depth < MAX_DEPTH) return group(caption(), schema, { root, required, depth });
  if (items.type === "string") return lines(caption("one a line"), schema, required);
  if (schema.type === "boolean") return checkbox(caption(), schema, required);
  if (["integer", "number"].includes(schema.type)) return number(caption(), schema, name);
  if (schema.type === "string") return text(caption(), schema);
  return schema.type || schema.anyOf || schema.oneOf ? json(caption("as JSON"), schema, name) : untyped(name, schema, required);
}

// One for each property of an object.
export function fieldsOf(schema, { root = schema, depth = 0 } = {}) {
  const fields = Object.entries(schema.properties ?? {}).map(([name, each]) => {
    const required = schema.required?.includes(name) ?? false;
    return [name, field(name, each, { root, required, depth })];
  });
  return {
    elements: fields.map(([, { element }]) => element),
    read: () => Object.fromEntries(fields.map(([name, { read }]) => [name, read()])),
  };
}

// Follows a `$ref`, and takes "this or null" for this.
function resolved({ $ref, ...schema }, root) {
  if ($ref) schema = { ...$ref.split("/").slice(1).reduce((at, key) => at?.[key], root), ...schema };
  const { anyOf, ...rest } = schema;
  const others = anyOf?.filter(({ type }) => type !== "null");
  if (others?.length === 1) return { ...resolved(others[0], root), ...rest, nullable: anyOf.length > 1 };
  return "const" in schema ? { ...schema, enum: [schema.const] } : schema;
}

function captionOf(name, { description }, required, hint) {
  const notes = [!required && "optional", hint].filter(Boolean).join(", ");
  return make("span", "caption", name, notes && make("span", "quiet", ` (${notes})`), description && make("small", "quiet", description));
}

// `value` gives undefined for an empty control. That is null where null is the only way to say so.
function labelled(caption, box, schema, value) {
  const empty = schema.nullable && !("default" in schema) ? null : undefined;
  return { element: make("label", "", caption, box), read: () => (box.value.trim() ? value(box.value) : empty) };
}

const placeholderOf = (schema) => (schema.default == null ? "" : asText(schema.default));

function text(caption, schema) {
  const placeholder = placeholderOf(schema);
  const box = schema.format === "date" ? control("input", { type: "date" }) : control("textarea", { rows: 2, placeholder });
  return labelled(caption, box, schema, (typed) => typed);
}

function number(caption, schema, name) {
  const box = control("input", { inputMode: "decimal", placeholder: placeholderOf(schema) });
  return labelled(caption, box, schema, (typed) => {
    const digits = typed.trim().replace(/^(-?)0+(?=\d)/, "$1").replace(/^(-?)\./, (_, sign) => `${sign}0.`);
    if (/^-?\d+(\.\d+)?(e[+-]?\d+)?$/i.test(digits)) return parse(digits);
    throw new Error(`${name}: write a number such as 1200 or 2.5, with no commas.`);
  });
}

function json(caption, schema, name) {
  const box = control("textarea", { rows: 3, placeholder: schema.default == null ? "" : pretty(schema.default) });
  return labelled(caption, box, schema, (typed) => {
    try {
      return parse(typed);
    } catch {
      throw new Error(`${name}: this is not valid JSON.`);
    }
  });
}

function lines(caption, schema, required) {
  const box = control("textarea", { rows: 3, placeholder: schema.default?.join("\n") ?? "" });
  const { element, read } = labelled(caption, box, schema, (typed) => typed.split("\n").filter((line) => line.trim()));
  return { element, read: () => read() ?? (required ? [] : undefined) };
}

function choice(caption, schema) {
  const box = make("select", "", ...schema.enum.map((each, index) => new Option(asText(each), index)));
  box.selectedIndex = schema.enum.indexOf(schema.default);
  if (box.selectedIndex < 0) box.prepend(new Option("", "", true, true));
  return labelled(caption, box, schema, (index) => schema.enum[index]);
}

// With a default that the schema does not give, it starts as neither on nor off.
function checkbox(caption, schema, required) {
  const indeterminate = !required && typeof schema.default !== "boolean";
  const box = control("input", { type: "checkbox", checked: schema.default === true, indeterminate });
  return { element: make("label", "check", box, caption), read: () => (box.indeterminate ? undefined : box.checked) };
}

function choices(caption, values, defaults, required) {
  const boxes = values.map((each) => control("input", { type: "checkbox", checked: defaults.includes(each) }));
  const labels = boxes.map((box, index) => make("label", "check", box, asText(values[index])));
  return fieldset(caption, labels, required, () => values.filter((_, index) => boxes[index].checked));
}

function group(caption, schema, { root, required, depth }) {
  const { elements, read } = fieldsOf(schema, { root, depth: depth + 1 });
  return fieldset(caption, elements, required, read);
}

function fieldset(caption, children, required, read) {
  const element = make("fieldset", "", make("legend", "", caption), ...children);
  let isGiven = required;
  element.oninput = () => (isGiven = true);
  return { element, read: () => (isGiven ? read() : undefined) };
}

// As a key of a dict state is: the person says which type they mean.
function untyped(name, schema, required) {
  const kind = make("select", "", ...Object.entries(KINDS).map(([label, type]) => new Option(label, type)));
  kind.ariaLabel = `The type of ${name}`;
  const typed = () => field(name, { ...schema, type: kind.value }, { required });
  let current = typed();
  kind.onchange = () => current.element.replaceWith((current = typed()).element);
  return { element: make("div", "untyped", current.element, kind), read: () => current.read() };
}

import { action, copy, element } from "./dom.js";

// marked only parses. Each token becomes an element here, so no text is ever read as HTML.
const TAGS = { paragraph: "p", blockquote: "blockquote", strong: "strong", em: "em", del: "del" };
const SAFE_LINK = /^(https?:\/\/|mailto:)/i;

// An image is a link too, since showing it would fetch it.
function link(href, ...children) {
  if (!SAFE_LINK.test(href)) return element("span", {}, ...children);
  return element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, ...children);
}

function table({ header, rows, align }) {
  const row = (cells, tag) =>
    element("tr", {}, ...cells.map((cell, i) => element(tag, { align: align[i] ?? "" }, ...nodes(cell.tokens))));
  return element("table", {}, row(header, "th"), ...rows.map((cells) => row(cells, "td")));
}

function listItem({ task, checked, tokens }) {
  return element("li", {}, task ? (checked ? "☑ " : "☐ ") : "", ...nodes(tokens));
}

// marked escapes some tokens' `text` for HTML, so those are read from `raw`.
function node(token) {
  const { type, raw, tokens } = token;
  if (type in TAGS) return element(TAGS[type], {}, ...nodes(tokens));
  switch (type) {
    case "space":
      return "";
    case "text":
      return tokens ? element("span", {}, ...nodes(tokens)) : raw;
    case "escape":
      return raw.slice(1);
    case "heading":
      return element(`h${Math.min(token.depth + 2, 6)}`, {}, ...nodes(tokens));
    case "code":
      return element("pre", {}, action("Copy code", () => copy(token.text)), element("code", {}, token.text));
    case "codespan":
      return element("code", {}, raw.replace(/^`+|`+$/g, "").replace(/^ (.*) $/s, "$1"));
    case "list":
      return element(token.ordered ? "ol" : "ul", { start: token.start }, ...token.items.map(listItem));
    case "table":
      return table(token);
    case "link":
      return link(token.href, ...nodes(tokens));
    case "image":
      return link(token.href, raw);
    case "br":
    case "hr":
      return element(type, {});
    default:
      return element("span", { className: "raw" }, raw);
  }
}

const nodes = (tokens) => tokens.map(node);

export function markdown(text) {
  try {
    return nodes(marked.lexer(text, { ...marked.defaults, breaks: true, mangle: false }));
  } catch {
    return [element("p", { className: "raw" }, text)]; // It nests too deeply.
  }
}

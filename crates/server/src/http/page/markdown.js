// Turns Markdown into DOM nodes. Text only ever becomes text nodes, so nothing in it can be HTML.

const MAX_DEPTH = 12;
const FENCE = /^\s*(`{3,}|~{3,})[^`]*$/;
const HEADING = /^(#{1,6})\s+(.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]()#|])/,
    /(?<ticks>`{1,3})(?<code>[^`]+)\k<ticks>/,
    /!?\[(?<label>[^[\]\n]{1,500})\]\((?<url>[^()\s]{1,2000})\)/,
    /(?<bold>\*\*|(?<!\w)__)(?=\S)(?<strong>.{1,1000}?)(?<=\S)\k<bold>(?!\*)/,
    /~~(?<del>[^~\n]{1,1000})~~/,
    /(?<!\w)(?<slant>[*_])(?=[^\s*_])(?<em>.{1,1000}?)(?<=[^\s*_])\k<slant>(?!\w)/,
  ].map((part) => part.source).join("|"),
  "g",
);

export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

function spans(text, depth) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(SPAN)) {
    const { escaped, code, label, url } = match.groups;
    const tag = ["strong", "del", "em"].find((name) => match.groups[name]);
    nodes.push(text.slice(done, match.index));
    done = match.index + match[0].length;
    if (escaped) nodes.push(escaped);
    else if (code) nodes.push(element("code", [code]));
    else if (tag) nodes.push(element(tag, spans(match.groups[tag], depth + 1)));
    // An image becomes a link too, since loading it would tell its host what the model put in the address.
    else if (/^(https?|mailto):/i.test(url)) nodes.push(element("a", [label], { href: url, title: url, target: "_blank", rel: "noopener noreferrer" }));
    else nodes.push(match[0]);
  }
  return [...nodes, text.slice(done)];
}

function table(rows, depth) {
  const cells = (row) => row.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  const line = (row, index) => element("tr", cells(row).map((cell) => element(index ? "td" : "th", spans(cell.trim(), depth))));
  return element("table", rows.map(line));
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", [lines.join("\n")])];
  const nodes = [];
  let at = 0;
  const takeWhile = (belongs) => {
    const start = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(start, at);
  };
  const startsTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  const indentOf = (line) => line.length - line.trimStart().length;
  const list = ([, outer, firstMark]) => {
    const isNumbered = /\d/.test(firstMark);
    const items = [];
    for (let item; (item = ITEM.exec(lines[at] ?? "")) && /\d/.test(item[2]) === isNumbered; ) {
      const first = lines[at++].slice(item[0].length);
      const rest = takeWhile((line) => !line.trim() || indentOf(line) > outer.length);
      const inner = rest.map((line) => line.slice(Math.min(indentOf(line), item[0].length)));
      items.push(element("li", blocks([first, ...inner], depth + 1)));
    }
    return isNumbered ? element("ol", items, { start: parseInt(firstMark, 10) }) : element("ul", items);
  };
  while (at < lines.length) {
    const line = lines[at];
    const [fence, heading, item] = [FENCE, HEADING, ITEM].map((pattern) => pattern.exec(line));
    if (!line.trim()) {
      at++;
    } else if (fence) {
      at++;
      nodes.push(element("pre", [element("code", [takeWhile((next) => !next.trim().startsWith(fence[1])).join("\n")])]));
      at++;
    } else if (heading || RULE.test(line)) {
      nodes.push(heading ? element(`h${heading[1].length}`, spans(heading[2], depth)) : element("hr"));
      at++;
    } else if (QUOTE.test(line)) {
      nodes.push(element("blockquote", blocks(takeWhile((next) => QUOTE.test(next)).map((next) => next.replace(QUOTE, "")), depth + 1)));
    } else if (item) {
      nodes.push(list(item));
    } else if (startsTable()) {
      at += 2;
      nodes.push(table([line, ...takeWhile((next) => next.includes("|"))], depth));
    } else {
      at++;
      const continues = (next) => next.trim() && !startsTable() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(next));
      nodes.push(element("p", spans([line, ...takeWhile(continues)].join("\n"), depth)));
    }
  }
  return nodes;
}

export function render(text) {
  return element("div", blocks(text.split(/\r?\n/), 0), { className: "answer" });
}

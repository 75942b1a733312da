// The Markdown that models write, as elements. Text only ever goes into text nodes, so it can't become markup.

export function element(tag, ...children) {
  const made = document.createElement(tag);
  for (const child of children.flat()) made.append(child);
  return made;
}

const SPAN = /`([^`\n]+)`|(?<![\w)\]])\*\*(?=\S)(.{1,500}?)\*\*|(?<![\w*)\]])\*(?=[^\s*])([^*\n]{1,500})(?<=\S)\*(?![\w*])|\[([^\]\n]{1,200})\]\((https?:\/\/[^\s)]{1,2000})\)/g;

function spans(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    const [whole, code, strong, emphasis, label, href] = match;
    nodes.push(text.slice(end, match.index));
    end = match.index + whole.length;
    if (code) nodes.push(element("code", code));
    else if (strong) nodes.push(element("strong", spans(strong)));
    else if (emphasis) nodes.push(element("em", spans(emphasis)));
    else nodes.push(Object.assign(element("a", label), { href, title: href, target: "_blank", rel: "noreferrer" }));
  }
  return [...nodes, text.slice(end)];
}

const FENCE = /^( *)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^#{1,6} +(.*)/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const QUOTE = /^> ?/;
const ROW = /^\|.*\| *$/;
const RULE = /^(?:-{3,}|\*{3,}) *$/;
const TABLE_RULE = /^\|[ :|-]+$/;
const MAX_DEPTH = 8;

export function markdown(text, depth = 0) {
  const lines = text.split(/\r?\n/);
  const blocks = [];
  let next = 0;
  const takeWhile = (test) => {
    const start = next;
    while (next < lines.length && test(lines[next])) next++;
    return lines.slice(start, next);
  };
  const unindented = (inner, width) => inner.map((line) => line.replace(new RegExp(`^ {0,${width}}`), ""));
  const nested = (inner) => markdown(inner.join("\n"), depth + 1);

  while (next < lines.length) {
    const line = lines[next++];
    let match;
    if (!line.trim()) continue;
    if ((match = FENCE.exec(line))) {
      const code = takeWhile((each) => each.trim() !== match[2]);
      next++;
      blocks.push(element("pre", element("code", unindented(code, match[1].length).join("\n"))));
    } else if ((match = HEADING.exec(line))) {
      blocks.push(element("h3", spans(match[1])));
    } else if (RULE.test(line)) {
      blocks.push(element("hr"));
    } else if (depth < MAX_DEPTH && (match = ITEM.exec(line))) {
      const rest = takeWhile((each) => !each.trim() || each.startsWith(`${match[1]}  `));
      const item = element("li", nested([line.slice(match[0].length), ...unindented(rest, match[0].length)]));
      const tag = match[2] ? "ol" : "ul";
      if (match[2]) item.value = match[2];
      if (blocks.at(-1)?.localName !== tag) blocks.push(element(tag));
      blocks.at(-1).append(item);
    } else if (depth < MAX_DEPTH && QUOTE.test(line)) {
      const quoted = [line, ...takeWhile((each) => QUOTE.test(each))];
      blocks.push(element("blockquote", nested(quoted.map((each) => each.replace(QUOTE, "")))));
    } else if (ROW.test(line) && TABLE_RULE.test(lines[next] ?? "")) {
      next++;
      const cells = (row) => row.trim().slice(1, -1).split(/(?<!\\)\|/);
      const row = (source, tag) => element("tr", cells(source).map((cell) => element(tag, spans(cell.trim()))));
      blocks.push(element("table", row(line, "th"), takeWhile((each) => ROW.test(each)).map((each) => row(each, "td"))));
    } else {
      const continues = (each) => each.trim() && ![FENCE, HEADING, ITEM, QUOTE, ROW].some((kind) => kind.test(each));
      blocks.push(element("p", spans([line, ...takeWhile(continues)].join("\n"))));
    }
  }
  return blocks;
}

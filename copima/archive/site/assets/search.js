// The search page. Under `copima site --serve` it asks the server. Otherwise it loads the site's search files, and
// scans them for substrings, which needs no word boundaries. Text from GitLab is inserted only as text nodes.
"use strict";

const MAX_RESULT_COUNT = 100;
// A scope with more full text than this is searched by its titles only.
const MAX_FULL_TEXT_BYTES = 8e6;
const MAX_FULL_TEXT_FILES = 100;
const SIGILS = { issues: "#", merge_requests: "!", epics: "&" };
// The same folding as in tokens.py.
const PLAIN_LETTERS = { ø: "o", ł: "l", đ: "d", ı: "i", æ: "ae", œ: "oe", ß: "ss", ς: "σ" };
const ACCENTS = /[\u0300-\u036f\u0591-\u05bd\u05bf-\u05c2\u05c7\u064b-\u065f\ufe00-\ufe0f]/g;
const form = document.getElementById("search");
const parameters = new URLSearchParams(location.search);
const getParameter = (name) => (parameters.get(name) ?? "").trim();
const encodePath = (path) => path.split("/").map(encodeURIComponent).join("/");
const setStatus = (text) => (document.getElementById("status").textContent = text);

// The search files call these. A row is [type, page, title, state, author, date, restriction, body, note id].
let areas = [];
let hasSearchApi = false;
const rowsByPath = new Map();
globalThis.useSearchApi = () => (hasSearchApi = true);
globalThis.addDocuments = globalThis.addTitles = (path, rows) => rowsByPath.set(path, rows);
globalThis.addAreas = (rows) => {
  areas = rows.map(([path, name, kind, visibility, description, page, file, fileSize]) => {
    const restriction = visibility === "public" ? "" : `${visibility} ${kind}`;
    return { path, name, kind, restriction, description, page, file, fileSize };
  });
};

function loadScript(path) {
  return new Promise((onload, reject) => {
    const onerror = () => reject(new Error(`Cannot load ${path}.`));
    document.head.append(Object.assign(document.createElement("script"), { src: `../${encodePath(path)}`, onload, onerror }));
  });
}

function foldText(text) {
  if (/^[\0-\x7f]*$/.test(text)) return text.toLowerCase();
  const plainText = text.normalize("NFKD").toLowerCase().replace(ACCENTS, "").normalize("NFC");
  return plainText.replace(/[øłđıæœßς]/g, (letter) => PLAIN_LETTERS[letter]);
}

function parseTerms(query) {
  const matches = foldText(query).matchAll(/["“„]([^"“”]+)["”“]|(\S+)/g);
  return [...matches].map(([, phrase, word]) => phrase ?? word.replace(/\*$/, "")).filter(Boolean);
}

// Return 0 unless each term occurs. A match counts more in the title, in a short text, and at the start of a word.
function computeScore(terms, title, body) {
  const [foldedTitle, foldedBody] = [foldText(title), foldText(body)];
  const scoreText = (text, term) => {
    const index = text.indexOf(term);
    return index < 0 ? 0 : (/[a-z0-9]/.test(text[index - 1] ?? "") ? 1 : 3) / Math.log(20 + text.length);
  };
  const scores = terms.map((term) => 8 * scoreText(foldedTitle, term) + scoreText(foldedBody, term));
  return scores.includes(0) ? 0 : scores.reduce((a, b) => a + b, 1);
}

// Return the text around the first match, split so that the parts with odd indexes are the matches.
function createSnippet(text, terms) {
  const characters = [...text.normalize("NFC").replace(/\s+/g, " ").trim()];
  const foldedCharacters = characters.map(foldText);
  const offsets = foldedCharacters.flatMap((folded, index) => Array(folded.length).fill(index));
  const foldedText = foldedCharacters.join("");
  const isMatched = [];
  for (const term of terms)
    for (let index = foldedText.indexOf(term); index >= 0; index = foldedText.indexOf(term, index + term.length))
      for (const offset of offsets.slice(index, index + term.length)) isMatched[offset] = true;
  const start = Math.max(0, Math.min(isMatched.indexOf(true) - 60, characters.length - 200));
  const parts = [start ? "…" : ""];
  characters.slice(start, start + 200).forEach((character, index) => {
    if (Boolean(isMatched[start + index]) === (parts.length % 2 === 1)) parts.push("");
    parts[parts.length - 1] += character;
  });
  return characters.length > start + 200 ? [...parts, ...(parts.length % 2 ? [""] : []), "…"] : parts;
}

function findAreas(scope, terms) {
  if (!terms.length || ["type", "state", "author"].some(getParameter)) return [];
  const results = scope.map((area) => {
    const score = computeScore(terms, `${area.name} ${area.path}`, area.description);
    const { kind: type, name: title, path: reference, restriction, description: body } = area;
    return { score, type, title, reference, restriction, body, url: `${encodePath(area.page)}/index.html` };
  });
  return results.filter(({ score }) => score).sort((a, b) => b.score - a.score);
}

async function searchFiles(scope, terms) {
  const files = scope.filter((area) => area.fileSize);
  const totalSize = files.reduce((sum, area) => sum + area.fileSize, 0);
  const isFullText = files.length <= 1 || (files.length <= MAX_FULL_TEXT_FILES && totalSize <= MAX_FULL_TEXT_BYTES);
  await Promise.all((isFullText ? files.map((area) => area.file) : ["-/search/titles.js"]).map(loadScript));
  const filters = { type: getParameter("type"), state: getParameter("state"), author: getParameter("author").replace(/^@/, "") };
  const isAllowed = (name, value) => !filters[name] || filters[name].toLowerCase() === value.toLowerCase();
  const results = [];
  for (const area of files) {
    const titles = new Map();
    for (const [type, page, title, state, author, date, restriction, body = "", noteId] of rowsByPath.get(area.path) ?? []) {
      if (!noteId) titles.set(page, title);
      const score = isAllowed("type", type) && isAllowed("state", state) && isAllowed("author", author) && computeScore(terms, title, body);
      if (!score) continue;
      const [section, key] = page.split("/");
      const reference = area.path + (SIGILS[section] ? SIGILS[section] + key : `/-/${page}`);
      const url = `${encodePath(`${area.kind === "group" ? "groups/" : ""}${area.page}/-/${page}`)}/index.html`;
      results.push({ score, type, title: titles.get(page), state, author, date, body, noteId, reference, url, restriction: restriction || area.restriction });
    }
  }
  results.sort((a, b) => b.score - a.score || (a.date < b.date) - (a.date > b.date));
  const note = isFullText ? "" : " Only names and titles were searched. To search descriptions and comments, enter a project or a smaller group.";
  return { results, matchCount: results.length, note };
}

async function searchServer() {
  const response = await (await fetch(`../-/api/search${location.search}`)).json();
  if (response.error) throw new Error(response.error);
  return { ...response, note: response.isCapped ? " There are more, which were not ranked. Add a word or a filter." : "" };
}

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

function createResultItem(result, terms) {
  const { type, title, reference, state, author, date, restriction, url, noteId } = result;
  const snippet = result.snippet ?? createSnippet(result.body, terms);
  const details = [reference, type.replace("_", " ").replace("note", "comment"), state, author, date];
  return createElement(
    "li",
    {},
    url ? createElement("a", { href: `../${url}${noteId ? `#note_${noteId}` : ""}` }, title) : createElement("b", {}, title),
    " ",
    restriction && createElement("span", { className: "badge warning" }, restriction),
    createElement("small", {}, details.filter(Boolean).join(" · ")),
    createElement("p", {}, ...snippet.map((text, index) => (index % 2 ? createElement("mark", {}, text) : text))),
  );
}

async function runSearch() {
  await loadScript("-/search/server.js");
  Object.assign(form.querySelector("[value=commit]"), { hidden: !hasSearchApi, disabled: !hasSearchApi });
  for (const field of form.querySelectorAll("[name]")) field.value = getParameter(field.name);
  const terms = parseTerms(getParameter("q"));
  if (!terms.length && !getParameter("author")) return form.elements.q.focus();
  setStatus("Searching…");
  await loadScript("-/search/areas.js");
  const prefix = `${getParameter("area").toLowerCase().replace(/^\/+|\/+$/g, "")}/`;
  const scope = areas.filter((area) => prefix === "/" || `${area.path.toLowerCase()}/`.startsWith(prefix));
  if (!scope.length && prefix !== "/") throw new Error("The archive has no such group or project. Enter its full path.");
  const areaResults = findAreas(scope, terms);
  const { results, matchCount, note } = await (hasSearchApi && terms.length ? searchServer() : searchFiles(scope, terms));
  // Names may take at most half of the list, unless nothing else matches.
  const areaLimit = Math.max(MAX_RESULT_COUNT / 2, MAX_RESULT_COUNT - results.length);
  const shownResults = [...areaResults.slice(0, areaLimit), ...results].slice(0, MAX_RESULT_COUNT);
  const totalCount = areaResults.length + matchCount;
  const limitNote = totalCount > shownResults.length ? `, of which the best ${shownResults.length} are shown` : "";
  const list = document.getElementById("results");
  list.replaceChildren(...shownResults.map((result) => createResultItem(result, terms)));
  list.hidden = !totalCount;
  setStatus(`${totalCount.toLocaleString("en")} ${totalCount === 1 ? "match" : "matches"}${limitNote}.${note}`);
}

runSearch().catch((error) => setStatus(error.message));

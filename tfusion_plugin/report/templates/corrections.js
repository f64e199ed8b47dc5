// Collects the user's corrections, and saves them as the CSV file that `--known` takes.
// This follows journeys.js in one module, and uses its declarations.

const NOT_A_PERSON = "not a person";
const FORMULA_PATTERN = /^[=+\-@]/;
const correctionsFile = JSON.parse(getElement("correction-data").textContent);

/** Maps the key of each decision to {value, getLine}, where `getLine` gives its cells or null. */
const corrections = new Map();
let hasUnsavedCorrections = false;

function updateToggle(button) {
  const { key, value } = button.dataset;
  button.setAttribute("aria-pressed", corrections.get(key)?.value === value);
}

/** Records a decision, or withdraws it if `value` is empty. */
function setCorrection(key, value, getLine) {
  corrections.delete(key); // the later of two contradictory lines wins, so the order matters
  if (value) corrections.set(key, { value, getLine });
  hasUnsavedCorrections = corrections.size > 0;
  document.querySelectorAll("button[data-key]").forEach(updateToggle);
  getElement("corrections").hidden = !corrections.size;
  getElement("next-step").hidden = true;
  getElement("correction-count").textContent = (
    `${corrections.size} correction${corrections.size === 1 ? "" : "s"}`
  );
}

/** Creates a button that toggles the decision `key`, and withdraws those of `excludedKeys`. */
function createToggle(label, key, getLine, excludedKeys = []) {
  const button = createElement("button", {}, label);
  Object.assign(button.dataset, { key, value: label });
  button.addEventListener("click", () => {
    const isPressed = corrections.get(key)?.value === label;
    for (const excludedKey of excludedKeys) corrections.delete(excludedKey);
    setCorrection(key, isPressed ? "" : label, getLine);
  });
  updateToggle(button);
  return button;
}

/** Creates a labelled field whose valid, non-empty text is the decision `key`. */
function createField(label, key, getLine, getError = () => "") {
  const input = createElement("input", { value: corrections.get(key)?.value ?? "" });
  const message = createElement("em");
  input.addEventListener("input", () => {
    const text = input.value.trim();
    message.textContent = text && getError(text);
    setCorrection(key, message.textContent ? "" : text, () => getLine(text));
  });
  return createElement("label", {}, label, " ", input, " ", message);
}

function addQuestionButtons(card, index) {
  const figures = [...card.querySelectorAll("figure")];
  const [row, otherRow] = figures.map((figure) => figure.dataset.subjectRow);
  const key = `question ${index}`;
  const buttons = createElement("div", { className: "answers" });
  card.append(buttons);
  if (figures.length === 1) {
    const { identity } = figures[0].dataset;
    const subject = identity < 0 ? { row } : { identity };
    buttons.append(
      createToggle("A person", key, () => ({ answer: "person", row })),
      createToggle("Not a person", key, () => ({ name: NOT_A_PERSON, ...subject })),
    );
    return;
  }
  const trackKeys = [row, otherRow].map((subjectRow) => `rejection ${subjectRow}`);
  buttons.append(
    createToggle("Same person", key, () => ({ answer: "same", row, otherRow }), trackKeys),
    createToggle("Different people", key, () => ({ answer: "different", row, otherRow }), trackKeys),
  );
  figures.forEach((figure, side) => {
    const getLine = () => ({ name: NOT_A_PERSON, row: figure.dataset.subjectRow });
    figure.append(createToggle("Not a person", trackKeys[side], getLine, [key]));
  });
}

function getMergeError(text, identity) {
  const isIncomplete = journeys.length < site.personCount;
  const exists = isIncomplete || journeys.some((journey) => journey.identity === Number(text));
  return /^\d+$/.test(text) && exists && Number(text) !== identity ? "" : "is no other person's number";
}

/** Adds the button that expands a journey's card, and to an expanded card its controls. */
function addJourneyControls(card, journey, isExpanded) {
  const { identity, tracks } = journey;
  const toggle = createElement("button", { className: "expand" }, isExpanded ? "Close" : "Edit");
  toggle.addEventListener("click", () => {
    const replacement = createCard(journey, !isExpanded);
    card.replaceWith(replacement);
    replacement.querySelector(".expand").focus();
  });
  card.querySelector("header").prepend(toggle);
  if (!isExpanded) return;

  card.classList.add("expanded");
  card.querySelectorAll("figure").forEach((figure, index) => {
    const { row } = tracks[index];
    const getRemoval = () => {
      // If all the tracks are moved out, the first one stays.
      const isLeaving = (track) => (
        corrections.has(`removal ${track.row}`) || corrections.has(`rejection ${track.row}`)
      );
      const remaining = tracks.find((track) => !isLeaving(track)) ?? tracks[0];
      return remaining.row === row ? null : { answer: "remove", row, otherRow: remaining.row };
    };
    if (tracks.length > 1) figure.append(createToggle("Move out", `removal ${row}`, getRemoval));
  });
  card.append(createElement(
    "div", { className: "answers" },
    createField(journey.name ? "New name" : "Name", `name ${identity}`, (name) => ({ name, identity })),
    createField(
      "Same as person", `merge ${identity}`,
      (otherIdentity) => ({ answer: "same", identity, otherIdentity }),
      (text) => getMergeError(text, identity),
    ),
    createToggle("Not a person", `person ${identity}`, () => ({ name: NOT_A_PERSON, identity })),
  ));
}

/** Quotes a cell where necessary, and keeps a spreadsheet from evaluating it as a formula. */
function formatCell(value = "") {
  const text = String(value).replace(FORMULA_PATTERN, "'$&");
  return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function formatCorrections() {
  const { header, earlierLines, round } = correctionsFile;
  const newLines = [...corrections.values()]
    .map(({ getLine }) => getLine())
    .filter(Boolean)
    .map((line) => (
      [round, line.answer, line.row, line.otherRow, line.identity, line.otherIdentity, line.name]
    ));
  const lines = [header, ...earlierLines, ...newLines];
  return lines.map((cells) => `${cells.map(formatCell).join(",")}\r\n`).join("");
}

function saveCorrections() {
  // The time makes the name unique. A browser would rename a second file of the same name, and
  // the command would then read the first.
  const localTime = new Date(Date.now() - 60_000 * new Date().getTimezoneOffset()).toISOString();
  const timestamp = localTime.slice(0, 19).replace(/[-:]/g, "").replace("T", "-");
  const download = `corrections-${timestamp}.csv`;
  const href = URL.createObjectURL(new Blob([formatCorrections()], { type: "text/csv" }));
  createElement("a", { href, download }).click();
  hasUnsavedCorrections = false;
  getElement("correction-command").textContent = `${correctionsFile.command} ${download}`;
  getElement("next-step").hidden = false;
}

getElement("manual-corrections").hidden = true;
document.querySelectorAll(".question").forEach(addQuestionButtons);
cardExtensions.push(addJourneyControls);
getElement("save-corrections").addEventListener("click", saveCorrections);
addEventListener("beforeunload", (event) => hasUnsavedCorrections && event.preventDefault());

// Replaces the static sample of journeys with a searchable list of all indexed people.
// Text from the data reaches the page only as text nodes and attribute values, never as markup.

const PAGE_SIZE = 60;
const MINUTE = 60;

const getElement = (id) => document.getElementById(id);
const site = JSON.parse(getElement("journey-data").textContent);
for (const image of document.querySelectorAll("img[data-row]")) {
  site.thumbnails[image.dataset.row] = image.src;
}

/** The fields are in the order of `Journey` and `JourneyTrack` in journeys.py. */
function parseJourney([identity, name, note, isDoubtful, trackFields]) {
  const tracks = trackFields.map(([row, camera, entry, exit, timeLabel, stepLabel]) => (
    { row, camera, entry, exit, timeLabel, stepLabel }
  ));
  return { identity, name, note, isDoubtful, tracks };
}

const hasThumbnail = (journey) => journey.tracks[0].row in site.thumbnails;
const journeys = site.journeys.map(parseJourney).sort((a, b) => hasThumbnail(b) - hasThumbnail(a));

/** Functions of (card, journey) that add to each card after it is built. */
const cardExtensions = [];

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

function createStop(track, stepLabel) {
  const title = `row ${track.row}`;
  const src = site.thumbnails[track.row];
  const camera = site.cameras[track.camera].replace(/^\d+$/, "camera $&");
  const caption = createElement(
    "figcaption", {}, createElement("b", {}, camera), createElement("span", {}, track.timeLabel),
  );
  return createElement(
    "div", { className: "stop" },
    stepLabel !== null && createElement("span", { className: "step" }, stepLabel),
    createElement("figure", { title }, src && createElement("img", { src, alt: title }), caption),
  );
}

/** Builds a person's card. Unless `isExpanded`, the middle of a long journey is elided. */
function createCard(journey, isExpanded = false) {
  const half = site.tracksPerPerson / 2;
  const elidedCount = isExpanded ? 0 : Math.max(journey.tracks.length - site.tracksPerPerson, 0);
  const tracks = journey.tracks.filter((_, index) => index < half || index >= half + elidedCount);
  const stops = tracks.map((track, index) => {
    const stepLabel = elidedCount && index === half ? `→\n${elidedCount} more` : track.stepLabel;
    return createStop(track, index ? stepLabel : null);
  });
  const heading = `${journey.name ? `${journey.name}, person` : "Person"} ${journey.identity}`;
  const card = createElement(
    "article", { className: journey.isDoubtful ? "journey doubtful" : "journey" },
    createElement(
      "header", {},
      createElement("b", {}, heading), " ",
      createElement("span", { className: "note" }, journey.note), " ",
      journey.isDoubtful && createElement("em", {}, "doubtful"),
    ),
    createElement("div", { className: "strip" }, ...stops),
  );
  card.dataset.identity = journey.identity;
  for (const extendCard of cardExtensions) extendCard(card, journey, isExpanded);
  return card;
}

/** Returns the selected interval [start, end) relative to `site.origin`, or null for any time. */
function getSelectedInterval() {
  const minute = getElement("minute")?.value;
  if (minute) {
    const start = Date.parse(`${minute}Z`) / 1000 - site.origin; // the data is in local time too
    return [start, start + MINUTE];
  }
  const period = getElement("period").value;
  return period ? [period * site.periodLength, (Number(period) + 1) * site.periodLength] : null;
}

const normalizeText = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").trim().toLowerCase();

function filterJourneys(query, number) {
  const camera = getElement("camera").value;
  const interval = getSelectedInterval();
  const isInView = (track) => (!camera || track.camera === Number(camera))
    && (!interval || (track.entry !== null && track.entry < interval[1] && track.exit >= interval[0]));
  const isRequested = (journey) => !query || journey.identity === number
    || normalizeText(journey.name).includes(query);
  const onlyDoubtful = getElement("only-doubtful").checked;
  return journeys.filter((journey) => (
    (journey.isDoubtful || !onlyDoubtful) && isRequested(journey) && journey.tracks.some(isInView)
  ));
}

let matchingJourneys = [];

function appendPage() {
  const list = getElement("journey-list");
  const page = matchingJourneys.slice(list.childElementCount, list.childElementCount + PAGE_SIZE);
  list.append(...page.map((journey) => createCard(journey)));
  const [shown, matching] = [list.childElementCount, matchingJourneys.length];
  getElement("show-more").hidden = shown === matching;
  const count = `${matching.toLocaleString("en")} ${matching === 1 ? "person" : "people"}`;
  getElement("journey-status").textContent = (shown < matching ? `The first ${shown} of ` : "") + count
    + (journeys.length < site.personCount ? ", among those whom this page holds" : "");
}

function renderJourneys() {
  const query = normalizeText(getElement("find").value);
  const number = Number(/^(?:person\s*|#)?(\d+)$/.exec(query)?.[1]);
  matchingJourneys = filterJourneys(query, number);
  getElement("journey-list").replaceChildren();
  appendPage();
  const identity = matchingJourneys[0]?.identity ?? number;
  if (Number.isInteger(identity)) {
    getElement("search-command").textContent = `${site.searchCommand} ${identity}`;
  }
}

function handleFilterInput({ target }) {
  const otherTimeFilter = getElement({ period: "minute", minute: "period" }[target.id]);
  if (otherTimeFilter) otherTimeFilter.value = "";
  renderJourneys();
}

getElement("journey-list").classList.remove("static");
for (const element of document.querySelectorAll(".needs-script")) element.hidden = false;
for (const option of getElement("camera").options) option.disabled = false;
for (const control of document.querySelectorAll(".filters select, .filters input")) {
  control.addEventListener(control.tagName === "SELECT" ? "change" : "input", handleFilterInput);
}
getElement("show-more").addEventListener("click", appendPage);
// After the rest of the module has run, and so has registered its card extensions.
queueMicrotask(renderJourneys);

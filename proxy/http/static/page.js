// Polls `status` and draws it. Data reaches the document only through `el`, as text or as an attribute's value.

const POLL_MS = 1000;
const TIMEOUT_MS = 10000;
const ROWS = 10; // requests listed at first, and added by each "Show more"
const FITTED_REQUESTS = 40; // what "Latest activity" spans
const MAX_STACK = 6; // rows in a lane whose bars overlap
const GROUPS = [".bar", "[data-conversation]"]; // each is one stop of Tab, and the arrow keys move within it
const ARROWS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };
const KEY = "usher-api-key";
const TICKS_S = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 10800, 21600, 43200, 86400];

const REASONS = {
  warm: "The slot already held this conversation",
  empty: "The slot was empty",
  spare: "The slot held nothing that is still needed",
  prefix: "The slot held the start of this prompt",
  evict: "Another conversation had to give up the slot",
  client: "The client asked for this slot",
  server: "The choice was left to llama-server",
};

// An upstream's state: what the pill says, its tone, and what that means.
const STATES = {
  stuck: ["Server stuck", "bad", "It has stopped answering, or has made no progress for a minute."],
  down: ["Server down", "bad"],
  faulty: ["Server out of service", "bad"],
  loading: ["Server loading", "warn"],
  relaying: ["Only relaying", "warn", "Requests are relayed and measured, and nothing is sped up:"],
  asleep: ["Model asleep", "", "The next request wakes it."],
  ready: ["Live", "good"],
};

const $ = (id) => document.getElementById(id);
const view = { status: null, isPaused: false, conversation: null, request: null, rows: ROWS };
let nextPoll;

// Building and updating the document

/** `css` goes through the style object, since the Content-Security-Policy forbids style attributes. */
function el(selector, { css = {}, ...attributes } = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) if (value != null) node.setAttribute(name, value);
  for (const [name, value] of Object.entries(css)) node.style.setProperty(name, value);
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

const keyOf = (node) => node.dataset?.id ?? node.dataset?.key;

/** Changes only what differs, so that focus, tooltips and selected text outlive a poll. A keyed node keeps its key. */
function patch(parent, ...children) {
  const wanted = present(children);
  const keys = new Set(wanted.map(keyOf));
  for (const old of [...parent.childNodes]) if (keyOf(old) !== undefined && !keys.has(keyOf(old))) old.remove();
  const keyed = new Map([...parent.childNodes].map((old) => [keyOf(old), old]));
  wanted.forEach((fresh, index) => {
    const here = parent.childNodes[index] ?? null;
    const old = keyOf(fresh) !== undefined ? keyed.get(keyOf(fresh)) : here && keyOf(here) === undefined && here;
    if (!old) return parent.insertBefore(fresh.nodeType ? fresh : new Text(fresh), here);
    if (old !== here) parent.insertBefore(old, here);
    if (old.isEqualNode(fresh.nodeType ? fresh : null)) return;
    if (old.nodeName !== fresh.nodeName || !fresh.tagName) return old.replaceWith(fresh);
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) {
      if (name === "style") old.style.cssText = value;
      else old.setAttribute(name, value);
    }
    patch(old, [...fresh.childNodes]);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

// Figures and words

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const count = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (part, whole) => (whole ? `${Math.floor((100 * part) / whole)}%` : "–");
const percentile = (values, share) => values.toSorted((a, b) => a - b)[Math.ceil(values.length * share) - 1];
const timeOfDay = (at) => new Date(at * 1000).toLocaleTimeString("en-GB");
const phrase = (...parts) => present(parts).join(" · ");
const hasFailed = (request) => ![null, "answered", "relayed"].includes(request.result);
const isTrouble = (request) => hasFailed(request) || (request.miss && request.miss.cause !== "new-conversation");

function seconds(value) {
  if (value == null) return "–";
  if (value < 0) return `−${seconds(-value)}`;
  if (value < 1) return `${Math.round(value * 1000)} ms`;
  if (value >= 7200) return `${(value / 3600).toFixed(1)} h`;
  return value < 120 ? `${value.toFixed(1)} s` : `${(value / 60).toFixed(1)} min`;
}

const age = (value) => (value < 120 ? `${Math.max(0, Math.floor(value))} s` : seconds(value));

function bytes(value) {
  const unit = Math.min(4, Math.floor(Math.log2(value || 1) / 10));
  return `${+(value / 1024 ** unit).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][unit]}`;
}

/** Ten colours. Consecutive conversations are far apart on the wheel, and neighbours on it differ in lightness. */
function colour(id) {
  const step = ((id - 1) * 3) % 10;
  return id == null ? { "--chroma": 0 } : { "--hue": 255 + 36 * step, "--shade": 0.11 * (step % 2) };
}

const hasSeveral = () => view.status.upstreams.length > 1;
const serverName = (url) => view.status.upstreams.find((upstream) => upstream.url === url)?.name;
// A reply that is not streamed gives no sign of its first token, so its phase is known only at its end.
const phaseOf = ({ phase, end }, trace) => (phase === "prefill" && end == null && trace.streamed === false ? "prefill or reply" : phase);
const chip = (id) => id != null && el("span.chip.tinted", { css: colour(id) }, `#${id}`);
const isChosen = (trace) => view.conversation === null || trace.conversation === view.conversation;

// At a glance

function welcome({ requests, prefix }) {
  const root = new URL("..", location).href.replace(/\/$/, "");
  const base = root.endsWith(prefix) ? root : root + prefix;
  const options = `--url ${base}${sessionStorage.getItem(KEY) ? " --api-key KEY" : ""}`;
  return !requests.length && [
    el("h2", {}, "Connect an agent"),
    el("p", {}, "Start one with ", el("code", {}, `usher launch opencode ${options}`), ", or print its configuration with ",
      el("code", {}, `usher connect opencode ${options}`), "."),
    el("p.muted", {}, "Codex, Claude Code, Qwen Code and pi work in the same way. Any other client takes the base URL ",
      el("code", {}, `${base}/v1`), "."),
  ];
}

function ledger({ ledger: { net_s, gained_s, lost_s, in_words, first_day, last_day, features, persistent }, upstreams }) {
  const isNil = Math.abs(net_s) < 1;
  const outcome = !features.length ? "Nothing on record" : isNil ? "No gain or loss to speak of"
    : `${seconds(Math.abs(net_s))} ${net_s > 0 ? "gained" : "lost"}`;
  const days = first_day === last_day ? first_day : `${first_day} to ${last_day}`;
  const resting = upstreams.flatMap((upstream) => upstream.models.flatMap((model) =>
    model.ledger.filter((line) => line.stepped_back_until).map((line) => ({ ...line, upstream, model }))));
  return [
    el("div", {},
      el(isNil ? "p.figure.nil" : net_s > 0 ? "p.figure" : "p.figure.bad", {}, `${outcome} ${in_words}`),
      el("p.muted", {}, `${days}${persistent ? "" : ", since the proxy started"}. `,
        features.length > 0 && `Gained ${seconds(gained_s)} and lost ${seconds(lost_s)}. An estimate, against the same server alone.`)),
    el("dl", {}, features.filter((each) => each.gained_s + each.lost_s >= 0.05).map((each) =>
      el("div", {}, el("dt", {}, each.title), el(each.net_s <= -1 ? "dd.bad" : "dd", {}, seconds(each.net_s)),
        el("dd.muted", {}, `+${seconds(each.gained_s)}, −${seconds(each.lost_s)}`)))),
    resting.map(({ move, client, gained_s: gained, lost_s: lost, stepped_back_until: until, upstream, model }) =>
      el("p.warn.resting", {}, `${features.find((each) => each.name === move)?.title ?? move} has stepped back until `,
        `${timeOfDay(until)} for ${client} on ${phrase(model.name, upstream.name)}, because its latest uses lost time. `,
        `In this run it has gained ${seconds(gained)} and lost ${seconds(lost)}.`)),
  ];
}

function waited({ wait: { seconds: total, parts, is_worth_tuning }, ledger: { in_words } }) {
  return total > 0 && [
    el("h2", {}, `Still waited for: ${seconds(total)} ${in_words}`),
    el("p", {}, phrase(Object.entries(parts).map(([name, part]) => `${name.replace("-", " ")} ${percent(part, total)}`))),
    is_worth_tuning && el("p", {}, "No cache shortens replies and tool results. ", el("code", {}, "usher tune"), " looks for faster flags."),
  ];
}

function tiles({ requests, upstreams, snapshots }) {
  const measured = requests.filter((request) => request.prompt_tokens);
  const [reused, prompted] = [sum(measured, (r) => r.reused_tokens), sum(measured, (r) => r.prompt_tokens)];
  const firstTokens = requests.map((request) => request.first_token_s).filter((value) => value != null);
  const waits = requests.filter((request) => request.spans[0]?.phase === "queue").map((request) => request.queue_s);
  const queued = sum(upstreams.flatMap((upstream) => upstream.models), (model) => model.queued);
  const misses = requests.map((request) => request.miss).filter((miss) => miss && miss.cause !== "new-conversation");
  const tile = (id, name, value, note) =>
    el("div.card", { id }, el("dt", {}, name), el("dd.figure", {}, value), el("dd.muted", {}, note));
  return requests.length > 0 && [
    el("p.muted.caption", {}, `Over the last ${counted(requests.length, "request")}, since ${timeOfDay(Math.min(...requests.map((r) => r.started_at)))}`),
    tile("reuse", "Prompt reuse, the server's own included", percent(reused, prompted),
      `${count(reused)} of ${counted(prompted, "token")}`),
    tile("first-token", "First token, median", seconds(percentile(firstTokens, 0.5)),
      `95th percentile ${seconds(percentile(firstTokens, 0.95))}`),
    tile("wait", "Queue wait, median", seconds(percentile(waits, 0.5)),
      `95th percentile ${seconds(percentile(waits, 0.95))}${queued ? ` · ${queued} waiting` : ""}`),
    upstreams.every((upstream) => upstream.why_relaying) ?
    tile("repeated", "Prefill repeated", seconds(null), "not measured while it only relays") :
    tile("repeated", "Prefill repeated", seconds(sum(misses, (miss) => miss.seconds)),
      `${counted(sum(misses, (miss) => miss.tokens), "token")} in ${counted(misses.length, "request")}`),
    tile("snapshots", "Snapshots", count(snapshots.count),
      `${bytes(snapshots.bytes)} of ${bytes(snapshots.limit_bytes)}${snapshots.persistent ? ` in ${snapshots.folder ?? "its folder"}` : snapshots.count ? ", this run only" : ""}`),
  ];
}

function advice({ upstreams }) {
  const servers = upstreams.flatMap((upstream) => upstream.models.map((model) => ({ upstream, model })));
  return servers.flatMap(({ upstream, model }) => model.advice.map(({ flags, why }) =>
    el("li", {}, el("code", {}, flags), el("span", {}, `${why[0].toUpperCase()}${why.slice(1)}.`,
      servers.length > 1 && el("span.muted", {}, ` ${phrase(model.name, upstream.name)}`)))));
}

// The timeline

function timeRange({ now, requests, chores }) {
  const length = Number($("range").value);
  if (length || !requests.length) return { from: now - (length || 30), to: now };
  const spans = [...requests, ...chores].flatMap((trace) => trace.spans);
  const to = spans.length ? Math.max(...spans.map((span) => span.end ?? now)) : now;
  const starts = requests.map((request) => request.started_at).toSorted((a, b) => a - b);
  return { from: Math.min(starts.at(-FITTED_REQUESTS) ?? starts[0], to - 2), to };
}

function timeline(status) {
  const range = timeRange(status);
  const traces = [...status.requests, ...status.chores];
  return status.upstreams.map((upstream) => {
    const own = (model) => traces.filter((trace) => trace.upstream === upstream.url && trace.model === model.model);
    const [name, tone, meaning] = STATES[upstream.state];
    return el("div.upstream", {},
      upstream.state !== "ready" && el(tone === "bad" ? "p.problem" : "p.notice", {}, el("b", {}, `${name}${hasSeveral() ? `: ${upstream.name}` : ""}. `),
        present([meaning, upstream.problem ?? upstream.why_relaying]).join(" ")),
      upstream.state === "ready" && !upstream.models.length &&
        el("p.empty", {}, upstream.needs_key
          ? `${upstream.name} takes another key. Its slots show once a client has used it, or with --upstream-api-key.`
          : `${upstream.name} has no slots to show until it is asked for a model.`),
      upstream.models.map((model) => server(upstream, model, own(model), range, status.now)));
  });
}

function server(upstream, model, traces, range, now) {
  const bars = traces
    .flatMap((trace) => trace.spans.map((span) => ({ ...span, end: span.end ?? now, label: phaseOf(span, trace), trace })))
    .filter((bar) => bar.end >= range.from && bar.start <= range.to)
    .sort((a, b) => a.start - b.start);
  const work = bars.filter((bar) => bar.phase !== "queue");
  const unplaced = work.filter((bar) => bar.trace.slot === null);
  const waits = bars.filter((bar) => bar.phase === "queue" && bar.end - bar.start > (range.to - range.from) / 1000);
  const facts = phrase(upstream.name, `${count(model.context_tokens)} tokens of context`,
    model.traits.snapshots ? "snapshots on" : `snapshots off: ${model.traits.why_no_snapshots ?? "not tested yet"}`);
  return el("div.server", {},
    el("h3", {}, model.name ?? "llama-server", el("span.muted", {}, facts)),
    model.slots.map((slot) =>
      lane("slot", `Slot ${slot.id}`, [work.filter((bar) => bar.trace.slot === slot.id)], range,
        chip(slot.conversation), el(`span.state.${slot.state}`, {}, slot.state),
        slot.tokens > 0 && el("span.muted", { title: "Tokens held" }, count(slot.tokens)))),
    unplaced.length > 0 && lane("stacked", "Slot unknown", stack(unplaced), range),
    lane("stacked", "Queue", stack(waits), range, el("span.muted", {}, `${model.queued} waiting`)),
    axis(range));
}

/** Rows of bars that do not overlap. Past MAX_STACK rows they do, so that a long queue keeps the page short. */
function stack(bars) {
  const rows = [[]];
  for (const bar of bars) {
    const free = rows.find((row) => !row.length || row.at(-1).end <= bar.start);
    if (free) free.push(bar);
    else if (rows.length < MAX_STACK) rows.push([bar]);
    else rows.at(-1).push(bar);
  }
  return rows;
}

const position = (at, { from, to }) => Math.min(100, Math.max(0, (100 * (at - from)) / (to - from)));

function lane(kind, name, rows, range, ...notes) {
  const byLength = rows.flat().sort((a, b) => a.end - a.start - (b.end - b.start));
  const longest = new Map(byLength.map((bar) => [bar.trace, bar])); // a request is labelled once
  const drawn = (bar) => {
    const { phase, start, end, trace } = bar;
    const [left, right] = [position(start, range), position(end, range)];
    const label = trace.conversation !== null && `#${trace.conversation}`;
    const marks = `${isChosen(trace) ? "" : ".faded"}${trace.id === view.request ? ".picked" : ""}`;
    const title = phrase(label, trace.role, `${bar.label} ${seconds(end - start)}`, trace.steps.join(", "));
    return el(`i.bar.tinted.${phase}${marks}`, {
      "data-request": trace.id,
      "data-key": `${trace.id} ${start} ${phase}`,
      role: "button",
      tabindex: -1,
      "aria-label": title,
      title,
      css: { ...colour(trace.conversation), left: `${left}%`, width: `${right - left}%` },
    }, kind === "slot" && longest.get(trace) === bar && el("b", {}, label));
  };
  return el(`div.lane.${kind}`, { "data-key": name },
    el("span.name", {}, name),
    el("div.track", {}, rows.map((row) => el("div.row", {}, row.map(drawn)))),
    el("span.holds", {}, notes));
}

function axis(range) {
  const most = innerWidth < 900 ? 4 : 9;
  const step = TICKS_S.find((each) => (range.to - range.from) / each <= most) ?? range.to - range.from;
  const ticks = [];
  for (let at = Math.ceil(range.from / step) * step; at <= range.to; at += step) {
    const left = position(at, range);
    if (left > 4 && left < 96) ticks.push(el("span", { css: { left: `${left}%` } }, timeOfDay(at)));
  }
  return el("div.lane.axis", {}, el("div.track", {}, ticks));
}

function picked({ requests, chores }) {
  const trace = [...requests, ...chores].find((each) => each.id === view.request);
  return trace && requestTable([trace]);
}

// Conversations

function conversations({ conversations: all, upstreams, now }) {
  if (!all.length) return el("p.empty", {}, "None yet.");
  const slots = upstreams.flatMap(({ name, models }) =>
    models.flatMap((model) => model.slots.map((slot) => ({ ...slot, server: hasSeveral() && name }))));
  const known = new Set(all.map((each) => each.id));
  const branch = (members) => members.length > 0 && el("ul", {}, members.toSorted((a, b) => b.id - a.id).map(item));
  const item = ({ id, role, turns, prompt_tokens, running, queued, client, seen_at, first_words }) => {
    const slot = slots.find((each) => each.conversation === id);
    return el("li", { "data-id": id },
      el("button", { "data-conversation": id, tabindex: -1, "aria-pressed": id === view.conversation },
        chip(id),
        el("span", {}, phrase(role, client !== "other" && client), el("small.words", {}, first_words),
          el("small.muted", {}, phrase(turns > 0 && counted(turns, "turn"), turns > 0 && counted(prompt_tokens, "token"), `${age(now - seen_at)} ago`))),
        el(running ? "span.state.busy" : "span.state", {}, queued ? "queued" : running ? "running" : slot && phrase(slot.server, `slot ${slot.id}`))),
      branch(all.filter((each) => each.parent === id)));
  };
  return branch(all.filter((each) => !known.has(each.parent)));
}

// Requests

function requests(status) {
  if (!status.requests.length) return el("p.empty", {}, "No requests yet.");
  const recent = new Set(status.requests.map((request) => request.id));
  const listed = [...status.requests, ...status.history.filter((request) => !recent.has(request.id))]
    .filter((request) => isChosen(request) && (!$("trouble").checked || isTrouble(request)))
    .sort((a, b) => (a.result !== null) - (b.result !== null) || b.id - a.id);
  if (!listed.length) return el("p.empty", {}, "No request matches.");
  const rows = Math.max(view.rows, listed.filter((request) => request.result === null).length);
  const left = listed.length - rows;
  return [requestTable(listed.slice(0, rows)), left > 0 && el("button", { id: "more" }, `Show more (${left})`)];
}

const COLUMNS = {
  Time: (r) => timeOfDay(r.started_at),
  Conversation: (r) => [chip(r.conversation), ` ${r.role ?? r.route}`],
  Slot: (r) => [hasSeveral() && r.upstream && el("span.muted", {}, `${serverName(r.upstream)} `), r.slot ?? "–", " ", r.reason && el("abbr", { title: REASONS[r.reason] }, r.reason)],
  Reused: (r) => r.prompt_tokens
    ? [percent(r.reused_tokens, r.prompt_tokens), el("span.muted", {}, ` of ${count(r.prompt_tokens)}`)] : "–",
  Queue: (r) => seconds(r.queue_s),
  "First token": (r) => seconds(r.first_token_s),
  Total: (r) => (r.result === null ? el("span.state.busy", {}, r.spans.length ? phaseOf(r.spans.at(-1), r).replace("queue", "queued") : "arriving") : seconds(r.duration_s)),
};

function requestTable(traces) {
  const columns = Object.entries(COLUMNS);
  return el("table", {},
    el("thead", {}, el("tr", {}, columns.map(([name]) => el("th", {}, name)))),
    traces.map((trace) =>
      el(trace.id === view.request ? "tbody.picked" : "tbody", { "data-id": trace.id },
        el("tr", {}, columns.map(([name, cell]) => el("td", { "data-label": name }, cell(trace)))),
        el("tr", {}, el("td.story", { colspan: columns.length }, story(trace))))));
}

function story(trace) {
  const { miss } = trace;
  return [
    trace.route !== "chore" && hasFailed(trace) && el("span.tag.bad", {}, phrase(trace.result, trace.status)),
    trace.resumed && el("span.tag.good", {}, "resumed"),
    trace.ahead_used_tokens > 0 && el("span.good", {}, `${counted(trace.ahead_used_tokens, "token")} prefilled ahead`),
    trace.ahead_wasted_tokens > 0 && el("span.muted", {}, `${counted(trace.ahead_wasted_tokens, "token")} ahead in vain`),
    miss && el("span.miss", {},
      el(miss.cause === "new-conversation" ? "span.tag" : "span.tag.warn", {}, miss.cause),
      ` ${counted(miss.tokens, "token")}`,
      miss.seconds > 0 && `, ${seconds(miss.seconds)}`,
      miss.at_token !== null && `, from token ${count(miss.at_token)}`,
      miss.message !== null && ` in message ${miss.message}`),
    el("span.steps", {}, trace.steps.join(" → ")),
    trace.error && el("p.why.bad", {}, trace.error),
    miss && (miss.cause !== "new-conversation" || trace.id === view.request) &&
      el("p.why", {}, `${miss.explanation} `, el("b", {}, "Cure: "), miss.cure),
    miss?.text && el("div.excerpt", {},
      el("span.muted", {}, "was"), el("code", {}, miss.text.before, el("del", {}, miss.text.was)),
      el("span.muted", {}, "now"), el("code", {}, miss.text.before, el("ins", {}, miss.text.now))),
  ];
}

// Polling and controls

function showHealth(text, tone) {
  if ($("health").textContent !== text) $("health").textContent = text; // a screen reader announces every write
  $("health").className = `pill ${tone}`;
}

function draw() {
  const { status } = view;
  document.querySelector("main").hidden = !status;
  if (!status) return;
  $("version").textContent = status.version;
  const focused = document.activeElement;
  if (focused !== $("number")) $("number").value = view.conversation ?? "";
  for (const part of [welcome, ledger, waited, tiles, advice, timeline, picked, conversations, requests]) {
    patch($(part.name), part(status));
  }
  for (const selector of GROUPS) {
    const members = [...document.querySelectorAll(selector)];
    (members.includes(focused) ? focused : members[0])?.setAttribute("tabindex", 0);
  }
  if (focused.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true }); // it was moved
  $("advice-card").hidden = !$("advice").hasChildNodes();
}

function accept(status) {
  const states = status.upstreams.map((upstream) => upstream.state);
  const troubled = status.upstreams.filter(({ state }) => STATES[state][1] === "bad" || state === "loading");
  if (status.draining) showHealth("Stopping", "warn");
  else if (troubled.length && troubled.length < states.length) showHealth(`Not ready: ${troubled.map((each) => each.name).join(", ")}`, "warn");
  else showHealth(...STATES[Object.keys(STATES).find((state) => states.includes(state))]);
  // After a restart of the proxy, the same numbers belong to other conversations and requests.
  if (view.status && view.status.saved.since !== status.saved.since) view.conversation = view.request = null;
  view.status = status;
}

function askForKey(wasRefused, servers) {
  const names = (list) => list.map((server) => server.name).join(", ");
  const [ready, away] = [servers.filter((server) => !server.unchecked), servers.filter((server) => server.unchecked)];
  $("asker").textContent = names(servers);
  $("refused").textContent = `The key was not accepted by ${names(ready)}.`
    + away.map(({ name, unchecked }) => ` ${name} is ${unchecked}, and could not check it.`).join("");
  sessionStorage.removeItem(KEY);
  view.status = null;
  showHealth("Key needed", "warn");
  $("refused").hidden = !wasRefused;
  $("unlock").hidden = false;
  $("key").focus();
}

/** Resolves to the status, or for a 401 to `{ locked }`, which says what each server made of the key. */
async function fetchStatus(key, query) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const reply = await fetch(`status?${query}`, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (reply.status === 401) return { locked: { servers: [{ name: "the server" }], ...(await reply.json().catch(() => ({}))) } };
  if (!reply.ok) throw new Error(`HTTP ${reply.status}`);
  return reply.json();
}

const queryOfView = () => `period=${$("period").value}&conversation=${view.conversation ?? 0}`;

async function poll() {
  const [key, query] = [sessionStorage.getItem(KEY), queryOfView()];
  const answer = await fetchStatus(key, query).catch((error) => error);
  if (view.isPaused || key !== sessionStorage.getItem(KEY) || query !== queryOfView()) return; // a later poll has taken over
  const isLost = answer instanceof Error;
  const unchecked = key && answer.locked?.unchecked;
  const needsKey = Boolean(answer.locked) && !unchecked;
  $("lost").hidden = !isLost && !unchecked;
  $("unlock").hidden = !needsKey;
  if (isLost) {
    showHealth("Disconnected", "bad");
    const age = view.status ? ` This is its state at ${timeOfDay(view.status.now)}.` : "";
    $("lost").textContent = `Cannot reach the proxy (${answer.message}). Trying again.${age}`;
  } else if (unchecked) {
    showHealth(...STATES[unchecked]);
    $("lost").textContent = `${answer.locked.servers.map((server) => server.name).join(", ")} cannot check the key yet. Trying again.`;
  } else if (needsKey) askForKey(key !== null, answer.locked.servers);
  else accept(answer);
  $("forget").hidden = !sessionStorage.getItem(KEY);
  $("pause").hidden = needsKey;
  clearTimeout(nextPoll);
  // Each refusal costs the server a call and a log line, so a locked page waits for its key.
  if (!needsKey) nextPoll = setTimeout(() => document.hidden || poll(), POLL_MS);
  draw();
}

function setPaused(isPaused) {
  view.isPaused = isPaused;
  $("pause").setAttribute("aria-pressed", isPaused);
  if (isPaused) showHealth("Paused", "");
  else poll();
}

$("pause").onclick = () => setPaused(!view.isPaused);
$("forget").onclick = () => {
  sessionStorage.removeItem(KEY);
  setPaused(false);
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY, $("key").value.trim());
  $("key").value = "";
  poll();
};
$("range").onchange = $("trouble").onchange = window.onresize = draw;
$("period").onchange = () => setPaused(false);
$("number").oninput = () => {
  view.conversation = Math.max(0, Math.trunc($("number").valueAsNumber)) || null;
  setPaused(false);
};
document.onvisibilitychange = () => document.hidden || poll();
document.querySelector("main").onclick = ({ target }) => {
  for (const name of ["conversation", "request"]) {
    const id = Number(target.closest(`[data-${name}]`)?.dataset[name]);
    if (id) view[name] = view[name] === id ? null : id;
  }
  if (target.id === "more") view.rows += ROWS;
  draw();
  if (target.closest("[data-conversation]")) poll(); // its older requests come from the history
};
document.querySelector("main").onkeydown = (event) => {
  const group = GROUPS.find((selector) => event.target.matches(selector));
  if (group && event.key in ARROWS) {
    event.preventDefault();
    const members = [...document.querySelectorAll(group)];
    members[members.indexOf(event.target) + ARROWS[event.key]]?.focus();
    return draw();
  }
  if (!event.target.matches(".bar") || !["Enter", " "].includes(event.key)) return;
  event.preventDefault();
  event.target.click();
};
poll();

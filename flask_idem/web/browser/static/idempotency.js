// Flask-Idem: gives a key to each POST form, and to each htmx, Turbo or jQuery request that may change something.
(() => {
  "use strict";

  const INSTALLED = Symbol.for("flask-idem");
  if (globalThis[INSTALLED]) return; // htmx runs the scripts of a swapped page again.
  globalThis[INSTALLED] = true;

  const { field, header } = document.currentScript.dataset;
  const on = (type, listener) => addEventListener(type, listener, true);

  // crypto.randomUUID is missing on plain HTTP.
  const randomDigit = () => (crypto.getRandomValues(new Uint8Array(1))[0] % 16).toString(16);
  const newKey = () => "xxxxxxxx-xxxx-4xxx-8xxx-xxxxxxxxxxxx".replace(/x/g, randomDigit);

  function remembered(map, name, make) {
    if (!map.has(name)) map.set(name, make());
    return map.get(name);
  }

  const optsOut = (element) =>
    element && (element.closest("[data-no-idempotency]") || optsOut(element.getRootNode().host));

  function wantsKey(method, url, element) {
    return /^(post|put|patch|delete)$/i.test(method) &&
      new URL(url || location.href, document.baseURI).origin === location.origin &&
      !optsOut(element);
  }

  const asText = (...parts) => JSON.stringify(parts, (_, part) => part instanceof File ? [part.name, part.size] : part);

  // Only what the visitor typed or chose makes a new request: a script may put a fresh card token into each click.
  function chosen(entries, element) {
    const seen = "[name]:not([type=hidden], [hidden], [name*=captcha i])";
    const controls = [document, element.getRootNode()]
      .flatMap((root) => [...root.querySelectorAll(seen)])
      .filter((named) => named.matches("input, select, textarea, button") || named.constructor.formAssociated);
    const visible = new Set(controls.map((control) => control.getAttribute("name")));
    return [...entries].filter(([name]) => visible.has(name));
  }

  // Forms. What was sent is kept with the history entry, since Back may load the page anew.

  const storageName = () => `flask-idem ${globalThis.navigation?.currentEntry?.key ?? location.href}`;
  const sent = new Map();
  const unanswered = new Map();
  const formNames = new WeakMap();
  let submission = null;

  function withStorage(use) {
    try {
      use(sessionStorage);
    } catch {
      // It is blocked or full. The keys then last as long as the page does.
    }
  }

  function hash(text) {
    let sum = 0;
    for (const character of text) sum = Math.imul(sum ^ character.codePointAt(0), 0x01000193) + 1;
    return sum;
  }

  // A form is known by the hidden fields that it came with, as each row's delete form is by its id.
  const nameOf = (form) =>
    remembered(formNames, form, () => {
      const hidden = Array.from(form.querySelectorAll("input[type=hidden]"), ({ name, value }) => [name, value]);
      return hash(asText(form.getAttribute("action"), hidden.filter(([name]) => name !== field && !/srf/i.test(name))));
    });

  withStorage((storage) => {
    if (performance.getEntriesByType("navigation")[0]?.type !== "back_forward") storage.removeItem(storageName());
    for (const [name, last] of JSON.parse(storage.getItem(storageName())) ?? []) sent.set(name, last);
  });
  on("pageshow", (event) => event.persisted && unanswered.clear());

  // The events of a form in a shadow root never leave that root, so each root needs the listeners too.
  function watch(root) {
    root.addEventListener("submit", noteSubmission, true);
    root.addEventListener("formdata", addKey, true);
  }

  watch(globalThis);
  for (const type of ["click", "keydown"]) {
    on(type, (event) => event.composedPath().filter((node) => node instanceof ShadowRoot).forEach(watch));
  }
  for (const method of ["submit", "requestSubmit"]) {
    const original = HTMLFormElement.prototype[method];
    HTMLFormElement.prototype[method] = function (...parameters) {
      watch(this.getRootNode());
      if (method === "submit") submission = { form: this, event: {} }; // submit() fires no submit event.
      original.apply(this, parameters);
    };
  }

  function noteSubmission(event) {
    submission = { form: event.target, event };
  }

  // A custom element may keep its password input in its shadow root.
  const isPassword = (control) => control.type === "password" || control.shadowRoot?.querySelector("[type=password]");

  function addKey({ target: form, formData }) {
    // A script's own new FormData(form) comes here too, and we would never learn of its answer.
    if (submission?.form !== form || submission.event.eventPhase || submission.event.defaultPrevented) return;
    const { submitter } = submission.event;
    submission = null;
    const attribute = (name) => submitter?.getAttribute(`form${name}`) ?? form.getAttribute(name);
    if (!/^post$/i.test(attribute("method")) || !wantsKey("post", attribute("action"), form)) return;

    const name = nameOf(form), last = sent.get(name);
    const passwords = Array.from(form.elements).filter(isPassword);
    const secretNames = passwords.map((password) => password.getAttribute("name"));
    const typed = chosen(formData, form).filter(([name]) => !secretNames.includes(name));
    const content = hash(asText(attribute("action"), typed));
    if (!unanswered.has(name) && content !== last?.content) {
      // The field's key is never used, since a cache may have given the same page to another visitor.
      sent.set(name, { content, key: newKey() });
      withStorage((storage) => storage.setItem(storageName(), JSON.stringify([...sent])));
    }
    formData.set(field, remembered(unanswered, name, () => withPasswords(sent.get(name).key, passwords)));
  }

  // Not even a hash of a password is kept. It changes the key's last digits, so another password is another request.
  function withPasswords(key, passwords) {
    const digits = hash(asText(key, passwords.map(({ value }) => value))) >>> 0;
    return passwords.length ? key.slice(0, -8) + digits.toString(16).padStart(8, "0") : key;
  }

  // Requests that stay on the page. Each keeps its key until it succeeds: after an error it may have run all the same.

  // A ticket holds a key, the request that it is for, and that request's origin. It is open until the request succeeds.
  const open = new Set();
  const inFlight = new Set();
  const elementNames = new WeakMap();
  let isSecondClick = false;

  function ticketFor(request, origin = {}, reusable = open) {
    // A swap may have put a copy in the place of the element that was pressed.
    const isCopied = ({ pressed, place, values, whole }) =>
      pressed?.isConnected === false &&
      (whole === origin.whole || (place === origin.place && values === origin.values));
    const earlier = [...reusable].filter((ticket) => open.has(ticket));
    const ticket = earlier.find((ticket) => ticket.request === request) ??
      { ...origin, request, key: earlier.find(isCopied)?.key ?? newKey() };
    open.add(ticket);
    return ticket;
  }

  function originOf(element, trigger, method, url, entries) {
    if (!isPress(trigger)) return { changed: trigger?.type && element };
    const form = element.closest("form");
    const hidden = Array.from(form?.querySelectorAll("input[type=hidden]") ?? [], ({ name }) => name);
    const values = asText([...entries].filter(([name]) => ![field, ...hidden].includes(name)));
    const whole = asText(method, url, [...entries].filter(([name]) => name !== field && !/srf/i.test(name)));
    return { pressed: element, place: asText(method, url, form ? nameOf(form) : values), values, whole };
  }

  function settle(done, status) {
    inFlight.delete(done);
    if (!open.has(done) || !(status >= 200 && status < 400)) return;
    for (const kept of open) {
      // Once other values have been saved from there, going back to those that failed is a new change.
      const isSuperseded = kept.changed && kept.changed === done.changed && kept.request !== done.request;
      if (kept.key === done.key || (isSuperseded && !inFlight.has(kept))) open.delete(kept);
      else if (kept.place === done.place && kept.values !== done.values) delete kept.pressed;
    }
  }

  on("click", (event) => {
    const [{ form }] = event.composedPath();
    if (form) nameOf(form); // It may be new, and about to get a card token.
    isSecondClick = event.detail > 1;
    setTimeout(() => isSecondClick = false);
  });

  const isPress = (trigger) => trigger?.type === "click" || trigger?.type === "submit";
  const elementName = (element) => element && remembered(elementNames, element, newKey);
  const pressOf = (element, trigger, entries) =>
    asText(elementName(element), elementName(trigger.submitter), chosen(entries, element));

  const requestsInFlight = () => Array.from(inFlight, ({ request }) => request);

  // Unasked, htmx would queue it, send it after the answer, and show the result twice.
  const isRepeat = (press, trigger) =>
    requestsInFlight().includes(press) || (isSecondClick && trigger.type === "submit");

  // Where the page asks for a queue, a press can only be a retry of a request that had already failed by then.
  const failedSoFar = () => [...open].filter(({ key }) => ![...inFlight].some((ticket) => ticket.key === key));
  const isQueue = (sync) => /(^|:)\s*queue( (first|last|all))?\s*$/.test(sync);
  const hx = (element, name) => element.getAttribute(`hx-${name}`) ?? element.getAttribute(`data-hx-${name}`);

  // A form may be a payment. A queue around it, or one that spells out htmx's default, doesn't ask to send it twice.
  const asksForQueue = (element, trigger, inThisHtmx) =>
    trigger?.type === "submit" ? /(^|:)\s*queue all\s*$/.test(hx(element, "sync")) : inThisHtmx(element, trigger);

  // To see a queue where htmx sees none would run a double click twice, so these follow each version's inheritance.
  function asksForQueueInHtmx2(element, trigger) {
    const namesSync = (list) => /^\*$|(^| )hx-sync( |$)/.test(list);
    for (let holder = element; holder; holder = holder.parentElement) {
      if (holder !== element) {
        if (globalThis.htmx?.config.disableInheritance) {
          if (!namesSync(hx(holder, "inherit"))) continue;
        } else if (namesSync(hx(holder, "disinherit"))) break;
      }
      if (hx(holder, "sync")) return isQueue(hx(holder, "sync"));
    }
    return /^(first|last|all)$/.test(trigger["htmx-internal-data"]?.triggerSpec?.queue); // From hx-trigger.
  }

  function asksForQueueInHtmx4(element) {
    for (let holder = element; holder; holder = holder.parentElement) {
      const readsPlainName = holder === element || globalThis.htmx?.config.implicitInheritance;
      const sync = (readsPlainName ? hx(holder, "sync") : null) ?? hx(holder, "sync:inherited");
      if (sync !== null) return isQueue(sync);
    }
    return false;
  }

  // htmx 2 asks for confirmation before it queues a request, and gathers the values only afterwards.
  const fieldsInHtmx2 = ({ elt, verb }) => [
    ...(globalThis.htmx?.values(elt, verb) ?? new FormData(elt.closest("form") ?? undefined)).entries(), // A bundle.
  ];
  const pressInHtmx2 = (detail) => pressOf(detail.elt, detail.triggeringEvent, fieldsInHtmx2(detail));
  const whenPressed = new WeakMap();
  const hxVals = new WeakMap();
  const tickets = new WeakMap();
  const ticketMakers = new WeakMap();

  on("htmx:confirm", (event) => {
    const { verb, path, elt, triggeringEvent: trigger } = event.detail;
    if (!trigger?.type || !wantsKey(verb, path, elt)) return;
    // A queued request comes here again as it leaves the queue. What counts is how things stood at the click.
    const byElement = remembered(whenPressed, trigger, () => new Map());
    const { press } = remembered(byElement, elt, () => {
      if (asksForQueue(elt, trigger, asksForQueueInHtmx2)) return { reusable: failedSoFar() };
      return isPress(trigger) ? { press: pressInHtmx2(event.detail), underWay: requestsInFlight() } : {};
    });
    if (press && isRepeat(pressInHtmx2(event.detail), trigger)) {
      event.preventDefault();
      event.stopImmediatePropagation(); // The page's own dialog would send it after all.
    }
  });
  // htmx 2 works out hx-vals only as a request leaves the queue, so a click that repeats those is dropped here.
  on("htmx:configRequest", (event) => {
    const { elt, formData, triggeringEvent: trigger } = event.detail;
    const pressed = whenPressed.get(trigger)?.get(elt);
    if (!pressed || !isPress(trigger) || !elt.closest("[hx-vals], [data-hx-vals]")) return;
    const fields = fieldsInHtmx2(event.detail).map((entry) => asText(entry));
    const values = asText([...formData].filter((entry) => !fields.includes(asText(entry))));
    hxVals.set(event.detail, values);
    if (pressed.underWay?.includes(pressed.press + values)) {
      event.preventDefault();
      event.stopImmediatePropagation();
    }
  });
  on("htmx:beforeSend", ({ detail: { xhr, requestConfig } }) => {
    const ticket = tickets.get(requestConfig);
    if (!ticket) return;
    inFlight.add(ticket);
    xhr.addEventListener("readystatechange", () => xhr.readyState === xhr.DONE && settle(ticket, xhr.status));
  });
  // These two wait for the page's own listeners, which may change the address.
  addEventListener("htmx:configRequest", ({ detail: config }) => {
    const { verb, path, elt, formData, triggeringEvent: trigger } = config;
    if (!wantsKey(verb, path, elt)) return;
    const request = isPress(trigger)
      ? pressInHtmx2(config) + (hxVals.get(config) ?? "")
      : asText(verb, path, [...formData]);
    const origin = originOf(elt, trigger, verb, path, formData);
    tickets.set(config, ticketFor(request, origin, whenPressed.get(trigger)?.get(elt)?.reusable));
    config.headers[header] = tickets.get(config).key;
    if (!config.useUrlParams) config.parameters[field] = config.headers[header];
  });
  addEventListener("htmx:config:request", (event) => { // htmx 4
    const { ctx } = event.detail, { sourceElement: element, sourceEvent: trigger } = ctx;
    const { method, action, body } = ctx.request;
    if (!wantsKey(method, action, element)) return;
    const request = isPress(trigger)
      ? pressOf(element, trigger, body) + asText(ctx.vals)
      : asText(method, action, [...body]);
    const origin = originOf(element, trigger, method, action, body);
    const reusable = asksForQueue(element, trigger, asksForQueueInHtmx4) ? failedSoFar() : open;
    if (reusable === open) {
      if (isPress(trigger) && isRepeat(request, trigger)) return event.preventDefault();
      // A repeat that htmx holds back, as behind a dialog, must have the first one's key even after that has succeeded.
      if (isPress(trigger) || requestsInFlight().includes(request)) tickets.set(ctx, ticketFor(request, origin));
    }
    ticketMakers.set(ctx, () => ticketFor(request, origin, reusable));
  });
  // htmx 4 configures a request before it queues it. Only now is it known what became of those ahead.
  on("htmx:before:request", ({ detail: { ctx } }) => {
    if (!ticketMakers.has(ctx)) return;
    const ticket = remembered(tickets, ctx, ticketMakers.get(ctx));
    inFlight.add(ticket);
    ctx.request.headers[header] = ticket.key;
    ctx.request.body?.set?.(field, ticket.key);
  });
  on("htmx:finally:request", ({ detail: { ctx } }) => settle(tickets.get(ctx), "text" in ctx && ctx.response?.status));

  // Turbo. A request is not known by its element, since a data-turbo-method link makes a new form for each click.

  const answers = new WeakMap();
  const awaitingRender = [];

  on("submit", (event) => {
    const attribute = (name) => event.target.getAttribute(name);
    if (globalThis.Turbo && isSecondClick && wantsKey(attribute("method"), attribute("action"), event.target)) {
      event.preventDefault();
    }
  });
  on("turbo:submit-start", ({ detail: { formSubmission } }) => {
    const { formElement: form, submitter, fetchRequest } = formSubmission;
    const { method, url, headers, body } = fetchRequest;
    if (!wantsKey(method, url, form)) return;
    const fields = [...new FormData(form), [submitter?.name, submitter?.value]];
    const request = asText(method, url, nameOf(form), chosen(fields, form));
    if (!headers[header]) {
      tickets.set(formSubmission, ticketFor(request, originOf(form, { type: "submit" }, method, url, fields)));
      headers[header] = tickets.get(formSubmission).key;
    }
    // For a form with no fields, Turbo's body is the very object that holds the URL's query.
    if (body === url.searchParams) fetchRequest.body = new URLSearchParams(body);
    fetchRequest.body.set?.(field, headers[header]);
  });
  // The copy is made before the page's own listeners can use the body up.
  on("turbo:before-fetch-response", (event) => {
    const { fetchResponse } = event.detail;
    answers.set(fetchResponse, { event, copy: fetchResponse.response.clone() });
  });

  function willRender({ contentType, isHTML, redirected }, text, isTakenOver) {
    if (contentType?.startsWith("text/vnd.turbo-stream.html")) return /<turbo-stream[\s>]/i.test(text);
    return isHTML && text.trim() && (redirected || !isTakenOver); // A page takes a redirect over in order to visit it.
  }

  // Turbo enables the button before it has read and shown the answer. A click in between must still get the same key.
  on("turbo:submit-end", async ({ detail: { formSubmission, fetchResponse, success } }) => {
    if (!success || !tickets.has(formSubmission)) return;
    const rendered = new Promise((resolve) => awaitingRender.push(resolve));
    const { event, copy } = answers.get(fetchResponse);
    const text = await copy.text().catch(() => null);
    if (text === null) return; // An answer that breaks off is a lost answer.
    if (willRender(fetchResponse, text, event.defaultPrevented)) await rendered;
    settle(tickets.get(formSubmission), copy.status);
  });
  for (const type of ["turbo:render", "turbo:frame-render", "turbo:before-stream-render"]) {
    on(type, () => awaitingRender.splice(0).forEach((resolve) => resolve()));
  }

  // Requests that a script makes.

  const callOf = (method, url, data) =>
    asText(method, url, data instanceof Blob ? newKey() : data?.entries ? [...data] : data);

  async function mayChange(response) {
    if (response.status !== 409) return [502, 503, 504].includes(response.status);
    const problem = await response.clone().json().catch(() => null);
    return problem?.reason === "in_progress";
  }

  globalThis.idempotentFetch = async (url, { patience = 120, ...options } = {}) => {
    // This mode also stops a redirect from taking the key to another origin.
    const request = new Request(url, { method: "POST", ...options, mode: "same-origin" });
    if (!wantsKey(request.method, request.url)) {
      throw new TypeError("idempotentFetch sends only POST, PUT, PATCH and DELETE, to the page's own origin.");
    }
    const call = callOf(request.method, request.url, options.body);
    const ticket = request.headers.has(header) ? null : ticketFor(call);
    if (ticket) request.headers.set(header, ticket.key);

    const deadline = Date.now() + patience * 1000;
    for (let pause = 500;; pause = Math.min(pause * 2, 8000)) {
      let wait = pause;
      try {
        const response = await fetch(request.clone());
        await response.clone().blob(); // An answer that breaks off is a lost answer.
        settle(ticket, response.status);
        const retryAfter = response.headers.get("Retry-After");
        wait = Math.max(pause, retryAfter * 1000 || Date.parse(retryAfter) - Date.now() || 0);
        if (!await mayChange(response) || Date.now() + wait > deadline) return response;
      } catch (error) {
        if (request.signal.aborted || Date.now() + wait > deadline) throw error;
      }
      await new Promise((resolve) => setTimeout(resolve, wait));
    }
  };

  function start() {
    for (const form of document.forms) nameOf(form);
    // A header that the caller sets comes later, and replaces this one.
    globalThis.jQuery?.ajaxPrefilter?.(({ type, url, data }, _, xhr) => {
      if (!wantsKey(type, url)) return;
      const ticket = ticketFor(callOf(type, url, data));
      xhr.setRequestHeader(header, ticket.key);
      xhr.always(() => settle(ticket, xhr.status));
    });
  }
  if (document.readyState === "loading") on("DOMContentLoaded", start);
  else start();
})();

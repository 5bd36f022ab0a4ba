// Flask-Idem: gives a key to each POST form, and to each htmx or jQuery request that may change something.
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

  function wantsKey(method, url, element) {
    return /^(post|put|patch|delete)$/i.test(method) &&
      new URL(url || location.href, document.baseURI).origin === location.origin &&
      !element?.closest("[data-no-idempotency]");
  }

  const asText = (...parts) => JSON.stringify(parts, (_, part) => part instanceof File ? [part.name, part.size] : part);

  // Only what the visitor typed or chose makes a new request: a script may put a fresh card token into each click.
  function chosen(entries) {
    const unseen = "[type=hidden], [hidden], [name*=captcha i]";
    const controls = document.querySelectorAll(`:is(input, select, textarea, button)[name]:not(${unseen})`);
    const visible = new Set(Array.from(controls, (control) => control.getAttribute("name")));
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
  on("submit", (event) => submission = event);

  const submit = HTMLFormElement.prototype.submit; // It fires no submit event.
  HTMLFormElement.prototype.submit = function () {
    submission = { target: this };
    submit.call(this);
  };

  on("formdata", ({ target: form, formData }) => {
    // A script's own new FormData(form) comes here too, and we would never learn of its answer.
    if (submission?.target !== form || submission.eventPhase || submission.defaultPrevented) return;
    const { submitter } = submission;
    submission = null;
    const attribute = (name) => submitter?.getAttribute(`form${name}`) ?? form.getAttribute(name);
    if (!/^post$/i.test(attribute("method")) || !wantsKey("post", attribute("action"), form)) return;

    const name = nameOf(form), last = sent.get(name);
    const passwords = Array.from(form.elements).filter(({ type }) => type === "password");
    const typed = chosen(formData).filter(([name]) => !passwords.some((password) => password.name === name));
    const content = hash(asText(attribute("action"), typed));
    if (!unanswered.has(name) && content !== last?.content) {
      // The field's key is never used, since a cache may have given the same page to another visitor.
      sent.set(name, { content, key: newKey() });
      withStorage((storage) => storage.setItem(storageName(), JSON.stringify([...sent])));
    }
    formData.set(field, remembered(unanswered, name, () => withPasswords(sent.get(name).key, passwords)));
  });

  // Not even a hash of a password is kept. It changes the key's last digits, so another password is another request.
  function withPasswords(key, passwords) {
    const digits = hash(asText(key, passwords.map(({ value }) => value))) >>> 0;
    return passwords.length ? key.slice(0, -8) + digits.toString(16).padStart(8, "0") : key;
  }

  // Requests that stay on the page. Each keeps its key until it succeeds: after an error it may have run all the same.

  const keys = new Map();
  const inFlight = new Set();
  const requests = new WeakMap();
  const elementNames = new WeakMap();
  let isSecondClick = false;

  function keyOf(request, origin = {}) {
    // A swap may have put a copy in the place of the element that was pressed.
    const isCopied = ({ pressed, place, values, whole }) =>
      pressed?.isConnected === false &&
      (whole === origin.whole || (place === origin.place && values === origin.values));
    return remembered(keys, request, () => ({ ...origin, key: [...keys.values()].find(isCopied)?.key ?? newKey() }))
      .key;
  }

  function originOf(element, trigger, method, url, entries) {
    if (!isPress(trigger)) return { changed: trigger?.type && element };
    const form = element.closest("form");
    const hidden = Array.from(form?.querySelectorAll("input[type=hidden]") ?? [], ({ name }) => name);
    const values = asText([...entries].filter(([name]) => ![field, ...hidden].includes(name)));
    const whole = asText(method, url, [...entries].filter(([name]) => name !== field && !/srf/i.test(name)));
    return { pressed: element, place: asText(method, url, form ? nameOf(form) : values), values, whole };
  }

  function settle(request, status) {
    inFlight.delete(request);
    const done = keys.get(request);
    if (!done || !(status >= 200 && status < 400)) return;
    for (const [other, kept] of keys) {
      // Once other values have been saved from there, going back to those that failed is a new change.
      const isSuperseded = kept.changed && kept.changed === done.changed && !inFlight.has(other);
      if (kept.key === done.key || isSuperseded) keys.delete(other);
      else if (kept.place === done.place) delete kept.pressed;
    }
  }

  on("click", (event) => {
    if (event.target.form) nameOf(event.target.form); // It may be new, and about to get a card token.
    isSecondClick = event.detail > 1;
    setTimeout(() => isSecondClick = false);
  });

  const isPress = (trigger) => trigger?.type === "click" || trigger?.type === "submit";
  const elementName = (element) => element && remembered(elementNames, element, newKey);
  const pressOf = (element, trigger, entries) =>
    asText(elementName(element), elementName(trigger.submitter), chosen(entries));

  // htmx would queue it, send it after the answer, and show the result twice.
  const isRepeat = (press, trigger) => inFlight.has(press) || (isSecondClick && trigger.type === "submit");

  // htmx 2 asks for confirmation before it queues a request, and gathers the values only afterwards.
  function pressInHtmx2({ elt, verb, triggeringEvent }) {
    const values = globalThis.htmx?.values(elt, verb) ?? new FormData(elt.closest("form") ?? undefined); // A bundle.
    return pressOf(elt, triggeringEvent, values.entries());
  }

  on("htmx:confirm", (event) => {
    const { verb, path, elt, triggeringEvent: trigger } = event.detail;
    if (isPress(trigger) && wantsKey(verb, path, elt) && isRepeat(pressInHtmx2(event.detail), trigger)) {
      event.preventDefault();
      event.stopImmediatePropagation(); // The page's own dialog would send it after all.
    }
  });
  on("htmx:beforeSend", ({ detail: { xhr, requestConfig } }) => {
    const request = requests.get(requestConfig);
    if (!request) return;
    inFlight.add(request);
    xhr.addEventListener("readystatechange", () => xhr.readyState === xhr.DONE && settle(request, xhr.status));
  });
  // These two wait for the page's own listeners, which may change the address.
  addEventListener("htmx:configRequest", ({ detail: config }) => {
    const { verb, path, elt, formData, triggeringEvent: trigger } = config;
    if (!wantsKey(verb, path, elt)) return;
    const request = isPress(trigger) ? pressInHtmx2(config) : asText(verb, path, [...formData]);
    requests.set(config, request);
    config.headers[header] = keyOf(request, originOf(elt, trigger, verb, path, formData));
    if (!config.useUrlParams) config.parameters[field] = config.headers[header];
  });
  addEventListener("htmx:config:request", (event) => { // htmx 4
    const { ctx } = event.detail, { sourceElement: element, sourceEvent: trigger } = ctx;
    const { method, action, headers, body } = ctx.request;
    if (!wantsKey(method, action, element)) return;
    const request = isPress(trigger) ? pressOf(element, trigger, body) : asText(method, action, [...body]);
    if (isPress(trigger) && isRepeat(request, trigger)) return event.preventDefault();
    requests.set(ctx, request);
    headers[header] = keyOf(request, originOf(element, trigger, method, action, body));
    if (method !== "DELETE") body.set(field, headers[header]);
  });
  on("htmx:before:request", ({ detail: { ctx } }) => requests.has(ctx) && inFlight.add(requests.get(ctx)));
  on("htmx:finally:request", ({ detail: { ctx } }) => settle(requests.get(ctx), "text" in ctx && ctx.response?.status));

  function start() {
    for (const form of document.forms) nameOf(form);
    // A header that the caller sets comes later, and replaces this one.
    globalThis.jQuery?.ajaxPrefilter?.(({ type, url, data }, _, xhr) => {
      if (!wantsKey(type, url)) return;
      const request = asText(type, url, data instanceof Blob ? newKey() : data?.entries ? [...data] : data);
      xhr.setRequestHeader(header, keyOf(request));
      xhr.always(() => settle(request, xhr.status));
    });
  }
  if (document.readyState === "loading") on("DOMContentLoaded", start);
  else start();
})();

// Flask-Idem: reloads the page that says "still being handled". That resends the form, with its key, for the answer.
(() => {
  "use strict";

  const PATIENCE = 120_000, LONGEST_PAUSE = 15_000;

  // If a script has put this page into another, a reload would fetch that one, and forget the form's key.
  const [navigation] = performance.getEntriesByType("navigation");
  if (document.readyState !== "loading" || (navigation?.responseStatus ?? 409) !== 409) return;
  // Back or a restored tab may bring this page from the cache days later, when the key has expired.
  if (navigation?.type === "back_forward") return;

  // This is not kept in history.state, since replaceState turns the next reload into a GET.
  const name = `flask-idem waiting ${location.href}`;
  let since;
  try {
    since = (navigation.type === "reload" && Number(sessionStorage.getItem(name))) || Date.now();
    sessionStorage.setItem(name, since);
  } catch {
    return; // With no memory of the first reload, there would be no last one.
  }

  const waited = () => Date.now() - since;
  const pause = Math.max(document.currentScript.dataset.retryAfter * 1000, Math.min(waited() / 2, LONGEST_PAUSE));

  function show(isWaiting) {
    document.getElementById("idem-advice").hidden = isWaiting;
    document.getElementById("idem-waiting").hidden = !isWaiting;
  }

  function giveUp() {
    sessionStorage.removeItem(name);
    show(false);
  }

  addEventListener("DOMContentLoaded", () => {
    if (waited() + pause > PATIENCE) return giveUp();
    show(true);
    // A timer stands still while the device sleeps, and by then the key may have expired.
    const timer = setTimeout(() => {
      if (waited() > PATIENCE) return giveUp();
      show(false); // The browser may ask before it resends a form, and the visitor may say no.
      location.reload();
    }, pause);
    // A reload would cancel the visitor's own way out.
    addEventListener("beforeunload", () => {
      clearTimeout(timer);
      show(false);
    });
  });
})();

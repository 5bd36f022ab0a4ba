// A change whose answer is lost may have been saved. idempotentFetch sends it again with the same key, so it counts
// once, and the answer is the cart as it really is. Fetching only the cart would leave that key with the next press.
addEventListener("htmx:config:request", ({ detail: { ctx } }) => {
  ctx.fetch = (url, options) => idempotentFetch(url, { ...options, patience: 10 });
});

// htmx says nothing when a request fails for good, so the page does.
const showProblem = (isShown) => document.getElementById("problem").hidden = !isShown;

addEventListener("htmx:after:swap", () => showProblem(false));
addEventListener("htmx:error", () => showProblem(true));
addEventListener("htmx:response:error", ({ detail: { ctx } }) => {
  // The cart is no longer this visitor's, and its page says why.
  if ([403, 404].includes(ctx.response.status)) location.reload();
  else showProblem(true);
});

// htmx says nothing when a request fails, so the page does.
const showProblem = (isShown) => document.getElementById("problem").hidden = !isShown;

addEventListener("htmx:config:request", () => showProblem(false));
addEventListener("htmx:error", () => showProblem(true));
addEventListener("htmx:response:error", () => showProblem(true));

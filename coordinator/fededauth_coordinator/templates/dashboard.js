// Fetches the page again, and swaps the parts that changed. It works without this, by reloading.
const form = document.querySelector("form");
let latest = 0;

async function refresh() {
  const turn = ++latest;
  try {
    const reply = await fetch(location.href, { signal: AbortSignal.timeout(10000) });
    if (!reply.ok) throw new Error(reply.statusText);
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
    if (turn !== latest) return;
    for (const part of document.querySelectorAll("[data-live]")) {
      const next = fresh.getElementById(part.id);
      const selection = getSelection();
      if (!selection.isCollapsed && part.contains(selection.anchorNode)) continue;
      for (const open of part.querySelectorAll("details[open]")) {
        fresh.getElementById(open.id)?.setAttribute("open", "");
      }
      if (!part.isEqualNode(next)) part.replaceWith(next);
    }
    document.getElementById("lost").hidden = true;
  } catch {
    document.getElementById("lost").hidden = false;
  }
}

function search(event) {
  event.preventDefault();
  history.replaceState(null, "", "?" + new URLSearchParams(new FormData(form)));
  refresh();
}

form.addEventListener("input", search);
form.addEventListener("submit", search);
(async function again() {
  await new Promise((done) => setTimeout(done, 2000));
  if (!document.hidden) await refresh();
  again();
})();

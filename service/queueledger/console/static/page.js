// Optional enhancements. The server renders every page in full, and computes every figure.

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const loading = (on) => document.body.classList.toggle("loading", on);

async function fetchPage(url, signal) {
  const answer = await fetch(url, { signal });
  return new DOMParser().parseFromString(await answer.text(), "text/html");
}

// After Back, a form must show the settings of its page, not those that led away from it.
for (const form of document.forms) form.autocomplete = "off";
addEventListener("pageshow", ({ persisted }) => {
  loading(false);
  if (persisted) for (const form of document.forms) form.reset();
});
addEventListener("submit", (event) => loading(!event.defaultPrevented));
addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='/']:not([download])");
  const elsewhere = link && link.pathname + link.search !== location.pathname + location.search;
  if (elsewhere && !(event.ctrlKey || event.metaKey || event.shiftKey)) loading(true);
  if (event.target.closest("[data-print]")) print();
});

// Empty fields stay out of the URL, and a month and dates exclude each other.
addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
}, true);
addEventListener("input", ({ target }) => {
  for (const name of target.dataset.clears?.split(" ") ?? []) target.form.elements[name].value = "";
});

// The chosen month may lie beyond the edge of its strip.
const month = document.querySelector(".months [aria-current]");
if (month) month.parentElement.scrollLeft = month.offsetLeft + (month.offsetWidth - innerWidth) / 2;

// A column's tooltip shows its row from the table below the chart.
function addTooltip(chart) {
  const [drawing, tip] = all(".drawing, .tip", chart);
  const [titles, ...rows] = all("details tr", chart);
  drawing.addEventListener("pointermove", (event) => {
    const row = rows[event.target.dataset.column];
    tip.hidden = !row;
    if (!row) return;
    const lines = [...row.cells].slice(1).map((cell) => {
      const [line, value] = [document.createElement("div"), document.createElement("b")];
      value.textContent = cell.textContent;
      line.append(...titles.cells[cell.cellIndex].cloneNode(true).childNodes, value);
      return line;
    });
    tip.replaceChildren(row.cells[0].textContent, ...lines);
    const box = chart.getBoundingClientRect();
    const x = event.clientX - box.left;
    tip.style.left = `${Math.max(x > box.width / 2 ? x - tip.offsetWidth - 20 : x + 20, 0)}px`;
  });
  drawing.addEventListener("pointerleave", () => (tip.hidden = true));
  drawing.addEventListener("click", (event) => {
    if (event.pointerType !== "touch") rows[event.target.dataset.column]?.querySelector("a").click();
  });
}
const CHART = ".chart:has(.drawing)";
all(CHART).forEach(addTooltip);

// A slow part, such as a job's waiting reason, is a separate request, sent when it scrolls into view.
let asking = Promise.resolve();
const sight = new IntersectionObserver((entries) => {
  for (const { target: link } of entries.filter((entry) => entry.isIntersecting)) {
    sight.unobserve(link);
    link.setAttribute("aria-busy", "true");
    asking = asking.then(async () => {
      const page = await fetchPage(link.href).catch(() => null);
      const part = page?.querySelector(link.dataset.inline);
      if (part) link.replaceWith(part);
      else link.removeAttribute("aria-busy");
      if (part?.matches(CHART)) addTooltip(part);
    });
  }
}, { rootMargin: "400px" });
all("[data-inline]").forEach((link) => sight.observe(link));

// The slider keeps its focus, and the rest of the page follows it.
const slider = document.querySelector("#slider");
let timer, moving;
slider?.addEventListener("input", () => {
  clearTimeout(timer);
  timer = setTimeout(move, 150);
});

async function move() {
  const url = new URL(location);
  url.searchParams.set("at", new Date(slider.value * 1000).toISOString().replace(".000", ""));
  url.searchParams.delete("jobs");
  moving?.abort();
  const { signal } = (moving = new AbortController());
  loading(true);
  const page = await fetchPage(url, signal).catch(() => null);
  if (signal.aborted) return;
  if (!page?.querySelector("#moment")) return location.assign(url);
  for (const part of all("[data-moves]")) part.replaceWith(page.getElementById(part.id));
  slider.setAttribute("aria-valuetext", document.querySelector("#moment time").textContent);
  slider.defaultValue = slider.value;
  history.replaceState(null, "", url);
  loading(false);
}

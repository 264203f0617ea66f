// Single-key shortcuts. Each only saves some presses of Tab.
"use strict";

function moveAmongRuns(by) {
  const links = $$(".runs .title"), at = links.indexOf(document.activeElement);
  links[at < 0 ? 0 : at + by]?.focus();
}

/** A run's page adds its own. */
const shortcuts = {
  "/": () => $("#search").select(),
  "?": () => $("#keys").togglePopover(),
  u: () => $("#home").click(),
  j: () => moveAmongRuns(1),
  k: () => moveAmongRuns(-1),
  r: () => $("#message")?.focus(),
};

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented) return;
  if (event.target.matches("textarea, input[type=search]")) {
    if (event.key === "Escape") event.target.blur();
  } else if (Object.hasOwn(shortcuts, event.key)) {
    event.preventDefault();
    shortcuts[event.key]();
  }
});

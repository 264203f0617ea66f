// Logs. A viewer holds a few parts of its log, and fetches more as it is scrolled or as the log grows.
"use strict";

const MOST_PARTS = 6, PART_BYTES = 65536, EDGE_PX = 400;

class Viewer {
  constructor(details) {
    Object.assign(this, {details, pre: $("pre", details), slider: $("input", details), work: Promise.resolve()});
    this.pre.onscroll = () => this.look();
    this.slider.onchange = () => this.jump(this.slider.value / this.slider.max);
    $("[data-go=start]", details).onclick = () => this.jump(0);
    $("[data-go=end]", details).onclick = () => this.jump(1);
    this.jump(1);
  }

  get start() { return Number(this.pre.firstChild.dataset.start); }
  get end() { return Number(this.pre.lastChild.dataset.end); }
  get belowPx() { return this.pre.scrollHeight - this.pre.scrollTop - this.pre.clientHeight; }

  /** One request at a time, so that parts join up. */
  queue(task) {
    this.waiting = (this.waiting ?? 0) + 1;
    this.work = this.work.then(task).catch((error) => {
      if (!$("#offline").dataset.failed) report(error);
    }).finally(() => { this.waiting -= 1; });
  }

  async fetch(query) {
    const part = $("[data-start]", await load(withQuery(this.details.dataset.log, query)));
    this.size = Number(part.dataset.size);
    $(".tools", this.details).hidden = this.size <= PART_BYTES;
    $(".place-in-log", this.details).textContent = part.dataset.place;
    if (document.activeElement !== this.slider) this.slider.value = this.slider.max * part.dataset.end / this.size;
    return part;
  }

  jump(fraction) {
    this.queue(() => this.show(fraction));
  }

  async show(fraction) {
    this.wasLive = "live" in this.details.dataset;
    const part = await this.fetch(fraction < 1 ? {near: Math.floor(fraction * this.size)} : {});
    this.pre.replaceChildren(part);
    this.hasEnd = fraction === 1;
    this.pre.scrollTop = this.hasEnd ? this.pre.scrollHeight : fraction && EDGE_PX + 1;
  }

  /** Fetch what the reader is about to reach. With `isTick`, also what the step has added. */
  look(isTick = false) {
    if (this.waiting || !this.details.open) return;
    if (!this.pre.firstChild) this.jump(1);
    else if (this.belowPx < EDGE_PX && (!this.hasEnd || (isTick && this.wasLive))) this.queue(() => this.append());
    else if (this.pre.scrollTop < EDGE_PX && this.start > 0) this.queue(() => this.prepend());
  }

  async append() {
    const {pre} = this;
    this.wasLive = "live" in this.details.dataset;
    const part = await this.fetch({after: this.end}), isFollowing = this.hasEnd && this.belowPx < 30;
    this.hasEnd = this.size - part.dataset.start <= PART_BYTES;
    if (isFollowing && !this.hasEnd) return this.show(1); // it grows faster than anyone reads
    $(".unfinished", pre)?.remove();
    if (part.dataset.end - pre.lastChild.dataset.start <= PART_BYTES) {
      pre.lastChild.dataset.end = part.dataset.end;
      pre.lastChild.append(...part.childNodes);
    } else {
      pre.append(part);
    }
    if (pre.children.length > MOST_PARTS) this.keepingPlace(() => pre.firstChild.remove());
    if (isFollowing) pre.scrollTop = pre.scrollHeight;
  }

  async prepend() {
    const part = await this.fetch({before: this.start});
    this.keepingPlace(() => this.pre.prepend(part));
    if (this.pre.children.length <= MOST_PARTS) return;
    this.pre.lastChild.remove();
    this.hasEnd = false;
  }

  keepingPlace(change) {
    const fromEnd = this.pre.scrollHeight - this.pre.scrollTop;
    change();
    this.pre.scrollTop = this.pre.scrollHeight - fromEnd;
  }
}

const viewers = new WeakMap();
function lookAtLogs() {
  for (const details of document.hidden ? [] : $$("[data-log][open]")) {
    if (viewers.has(details)) viewers.get(details).look(true);
    else viewers.set(details, new Viewer(details));
  }
}

on("toggle", "[data-log]", lookAtLogs);
on("click", "a[href^='#log-']", (link) => { document.getElementById(link.hash.slice(1)).open = true; });
// The timeline shows its end, unless the reader has scrolled away from it.
const timeline = $(".timeline");
let isAtEnd = true;
timeline.onscroll = () => { isAtEnd = timeline.scrollHeight - timeline.scrollTop - timeline.clientHeight < 30; };
const showEnd = () => isAtEnd && timeline.scrollTo(0, timeline.scrollHeight);
document.addEventListener("updated", showEnd);
showEnd();

setInterval(lookAtLogs, 700);
lookAtLogs();

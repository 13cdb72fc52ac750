// Keeps a view still while its outputs are redrawn: see notebook_view.py. Saved notebooks hold this, under its version.
window.nbdistView2 ??= (() => {
  const parts = document.getElementsByClassName("nbd-piece");
  const all = (root, selector) => [...root.querySelectorAll(selector)];
  const kind = node => node.nodeName + (node.dataset?.key ?? node.classList?.[0] ?? "");

  // Changes `old` into `fresh`, and touches only what differs.
  function morph(old, fresh) {
    if (old.nodeType != 1) {
      let same = 0;
      if (old.data == fresh.data) return;
      while (same < old.length && old.data[same] == fresh.data[same]) same++;
      return old.replaceData(same, old.length, fresh.data.slice(same));
    }
    if (old.matches(".nbd-rich")) return;
    for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) != value) old.setAttribute(name, value);
    morphChildren(old, fresh);
  }

  function morphChildren(old, fresh) {
    const spare = new Map();
    for (const node of [...old.childNodes].reverse()) (spare.get(kind(node)) ?? spare.set(kind(node), []).get(kind(node))).push(node);
    const pairs = [...fresh.childNodes].map(node => [spare.get(kind(node))?.pop(), node]);
    for (const node of [...spare.values()].flat()) node.remove();
    let next = old.firstChild;
    for (const [twin, node] of pairs) {
      if (twin) morph(twin, node);
      if (twin && twin == next) next = next.nextSibling;
      else old.insertBefore(twin ?? node, next);
    }
  }

  // A pasted cell has the same names, so the nearest stage is a part's own. Also gives the output that holds the part.
  function home(part) {
    for (let box = part; box.parentElement; box = box.parentElement) {
      const stage = box.parentElement.querySelector(`[data-view="${part.dataset.view}"][data-part=stage]`);
      if (stage) return [stage, box];
    }
    return [];
  }

  const fold = box => box && (box.style.cssText = "display:block;height:0;min-height:0;padding:0;margin:0;overflow:hidden;visibility:hidden");

  // A chart comes as an image. As SVG it can be hovered over, and obeys the tabs.
  function unpackCharts(root) {
    for (const image of all(root, "img.nbd-chart")) {
      const bytes = Uint8Array.from(atob(image.src.split(",")[1]), letter => letter.charCodeAt(0));
      image.outerHTML = new TextDecoder().decode(bytes);
    }
  }

  function listen(view) {
    view.onchange = sync;
    view.onpointermove = view.onpointerleave = hover;
  }

  // A page that had finished before anything was shown has no reader's place to keep, so it stays as it came.
  function leaveInPlace(stage, part) {
    part.taken = part.inPlace = true;
    stage.finishedPage = part;
    unpackCharts(part);
    listen(part);
  }

  function needsNoStage(stage, part) {
    const isFirst = !stage.number && !stage.finishedPage;
    return isFirst && part.dataset.part == "page" && !+part.dataset.beat && !part.closest(".widget-htmlmath");
  }

  // The front end typesets maths and resolves links a little later, and only in the output that brought them.
  function take(stage, part, box) {
    part.taken = true;
    fold(box);
    const riches = all(part, ".nbd-rich").filter(rich => rich.firstChild);
    const late = riches.filter(rich => /[$\\]/.test(rich.textContent) || rich.querySelector('a,[src]:not([src^="data:"])'));
    if (part.dataset.part == "pictures") stage.pictures = new Map(riches.map(rich => [rich.dataset.key, rich]));
    else if (+part.dataset.number > (stage.number ?? 0)) {
      if (+part.dataset.fed && box.nextElementSibling) fold(box.nextElementSibling);
      Object.assign(stage, { number: +part.dataset.number, beat: +part.dataset.beat, heard: Date.now() });
      stage.next = part.cloneNode(true);
    }
    part.replaceChildren(...late);
  }

  function repaint(stage) {
    const selection = getSelection(), holds = node => !selection.isCollapsed && selection.containsNode(node, true);
    const places = all(stage, ".nbd-scroll")
      .filter(box => box.scrollTop < -4 || holds(box))
      .map(box => [box, box.scrollHeight + box.scrollTop]);
    // Once lines are being cut, those under the reader's eyes would go too.
    if (places.some(([box]) => box.closest(".nbd-log").querySelector(".nbd-gap"))) {
      const logs = all(stage, ".nbd-log");
      stage.paused = stage.next.cloneNode(true);
      all(stage.next, ".nbd-log").forEach((log, i) => logs[i] && log.replaceWith(logs[i].cloneNode(true)));
    } else stage.paused = null;
    unpackCharts(stage.next);
    morphChildren(stage, stage.next);
    stage.next = null;
    const earlierTab = stage.finishedPage?.querySelector(".nbd-tab :checked");
    if (earlierTab) all(stage, `.nbd-t${earlierTab.value} input`).forEach(tab => (tab.checked = true));
    stage.finishedPage = null;
    for (const [box, place] of places) if (Math.abs(box.scrollHeight + box.scrollTop - place) > 1) box.scrollTop = place - box.scrollHeight;
  }

  function tend(stage) {
    if (stage.next ??= stage.paused) repaint(stage);
    for (const rich of all(stage, ".nbd-rich:empty")) rich.innerHTML = stage.pictures?.get(rich.dataset.key)?.innerHTML ?? "";
    const stale = stage.beat > 0 && Date.now() - stage.heard > 3000 * stage.beat + 4000;
    stage.classList.toggle("nbd-stale", stale);
    stage.classList.toggle("nbd-live", stage.beat > 0 && !stale);
    stage.classList.toggle("nbd-paused", !!stage.paused);
    listen(stage);
  }

  function follow(stage, part) {
    for (const rich of part.children) {
      if (rich.copied == rich.innerHTML) continue;
      const first = rich.copied === undefined;
      rich.copied = rich.innerHTML;
      if (!first || rich.querySelector("mjx-container,.MathJax"))
        for (const twin of all(stage, `[data-key="${rich.dataset.key}"]`)) twin.innerHTML = rich.copied;
    }
  }

  function label(stage, part, box) {
    const tab = (stage.finishedPage ?? stage).querySelector(".nbd-tab :checked"), next = box.nextElementSibling;
    const hidden = tab && !part.querySelector(`.nbd-r${tab.value}`), still = part.querySelector(".nbd-still");
    if (still) still.hidden = !!next?.querySelector(".jupyter-widgets:not(.jp-OutputArea-output)");
    box.style.display = hidden ? "none" : "";
    if (next) next.style.display = hidden || (still && /model not found/.test(next.textContent)) ? "none" : "";
  }

  let tip;
  function hover(event) {
    tip?.remove();
    const chart = event.type == "pointermove" && event.target.closest("svg.nbd-chart");
    if (!chart) return;
    const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
    let best = { distance: 1e9 };
    for (const line of all(chart, "[data-points]").filter(line => getComputedStyle(line).display != "none")) {
      const points = line.dataset.points.split(" ");
      [...line.getAttribute("d").matchAll(/[ML]([-\d.]+) ([-\d.]+)/g)].forEach(([, x, y], i) => {
        const distance = Math.hypot(2 * (x - at.x), y - at.y);
        if (distance < best.distance) best = { distance, x, y, line, point: points[i].split(",") };
      });
    }
    if (!best.line) return;
    const spot = new DOMPoint(best.x, best.y).matrixTransform(chart.getScreenCTM());
    tip = Object.assign(document.createElement("div"), { className: "nbd-tip" });
    tip.textContent = `${best.line.dataset.who}, ${chart.dataset.x} ${best.point[0]}: ${best.point[1]}`;
    tip.style.cssText = `left:${spot.x}px;top:${spot.y}px;--own:${best.line.getAttribute("stroke")}`;
    document.body.append(tip);
  }

  function sync() {
    // An exported page arrives bit by bit, and half an output must not be taken for the whole.
    if (document.readyState == "loading") return;
    const stages = [...parts].filter(part => part.dataset.part == "stage");
    const others = [...parts].filter(part => part.dataset.part != "stage").map(part => [part, ...home(part)]).filter(found => found[1]);
    for (const [part, stage, box] of others) {
      if (part.dataset.part == "label" || part.taken) continue;
      if (needsNoStage(stage, part)) leaveInPlace(stage, part);
      else take(stage, part, box);
    }
    stages.forEach(tend);
    for (const [part, stage, box] of others) {
      if (part.dataset.part == "label") label(stage, part, box);
      else if (!part.inPlace) follow(stage, part);
    }
  }

  setInterval(sync, 300);
  return sync;
})();
window.nbdistView2();
